"""Policies as ONNX files. This package needs the `onnx` extra.

A policy is traced to a jaxpr, and each of its operations is written as ONNX nodes. So one
translation serves every agent and network, including a user's own.
"""
