"""Policies as files. All of this package but `files` is for ONNX, and needs the `onnx` extra.

A policy is traced to a jaxpr, and each of its operations is written as ONNX nodes. So one
translation serves every agent and network, including a user's own.
"""
