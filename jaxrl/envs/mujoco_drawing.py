"""Drawing MuJoCo models, as Brax, Playground and Gymnasium's MuJoCo envs have them.

Pictures need OpenGL. The web page does not, because the browser draws it, with Brax's viewer.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import mujoco
import numpy as np

from jaxrl.envs.jax.simulator import Pose
from jaxrl.errors import ConfigError

_HEIGHT, _WIDTH = 368, 480
_HIDDEN_GROUPS = 3  # from this group on, MuJoCo's own viewer hides shapes
_MOST_FACES = 2**16 // 3  # of one mesh, since the viewer numbers vertices in 16 bits
_DEFAULT_RGBA = (0.5, 0.5, 0.5, 1.0)
_SHAPES = {
    mujoco.mjtGeom.mjGEOM_SPHERE: "Sphere",
    mujoco.mjtGeom.mjGEOM_CAPSULE: "Capsule",
    mujoco.mjtGeom.mjGEOM_CYLINDER: "Cylinder",
    mujoco.mjtGeom.mjGEOM_BOX: "Box",
}


def pictures(poses: Sequence[Pose]) -> list[np.ndarray]:
    """Draw each pose through the model's first camera, as a uint8 image."""
    model = poses[0].model
    size = min(_HEIGHT, model.vis.global_.offheight), min(_WIDTH, model.vis.global_.offwidth)
    with needing_opengl():
        renderer = mujoco.Renderer(model, *size)
    with renderer:
        frames = []
        for data in _placed(poses):
            renderer.update_scene(data, camera=0 if model.ncam else -1)
            frames.append(renderer.render())
    return frames


@contextlib.contextmanager
def needing_opengl() -> Iterator[None]:
    """Turn MuJoCo's failure to open a drawing surface into advice."""
    try:
        yield
    except (mujoco.FatalError, ImportError, RuntimeError) as error:
        raise ConfigError.at(
            "env.id",
            f"MuJoCo needs OpenGL for a GIF or an MP4, and could not start it ({error}). "
            "Without a screen, set the variable MUJOCO_GL to egl or osmesa. Or end --out in "
            ".html, which needs no OpenGL.",
        ) from None


def page(poses: Sequence[Pose], step_seconds: float) -> str:
    """Return a web page that plays the poses in three dimensions."""
    with contextlib.redirect_stdout(sys.stderr):  # Brax prints as it loads
        from brax.io import html

    model = poses[0].model
    bodies: dict[str, list[dict[str, Any]]] = {}
    for index in range(model.ngeom):
        body = int(model.geom_bodyid[index])
        # The viewer reads a name as a path and writes it as markup, so only word characters stay.
        name = re.sub(r"\W", "_", f"{model.body(body).name}_{body}", flags=re.ASCII)
        for shape in _shapes(model, index):
            place = {"pos": model.geom_pos[index], "rot": model.geom_quat[index]}
            shape |= {**place, "link_idx": body - 1, "rgba": _colour(model, index)}
            bodies.setdefault(name if body else "world", []).append(shape)
    states = [{"pos": d.xpos[1:].copy(), "rot": d.xquat[1:].copy()} for d in _placed(poses)]
    scene = {"opt": {"timestep": step_seconds}, "geoms": bodies, "states": {"x": states}}
    text = json.dumps(scene, default=lambda array: array.round(5).tolist())
    return html.render_from_json(text, height="100vh", colab=False, base_url=None)


def _placed(poses: Sequence[Pose]) -> Iterator[Any]:
    """Yield MuJoCo's data at each pose, up to the first whose physics has blown up."""
    model, data = poses[0].model, mujoco.MjData(poses[0].model)
    for pose in poses:
        if not np.isfinite(pose.qpos).all():
            return
        data.qpos = pose.qpos
        if pose.mocap is not None:
            data.mocap_pos, data.mocap_quat = pose.mocap
        mujoco.mj_fwdPosition(model, data)
        yield data


def _colour(model: Any, index: int) -> np.ndarray:
    own, material = model.geom_rgba[index], model.geom_matid[index]
    return model.mat_rgba[material] if material >= 0 and (own == _DEFAULT_RGBA).all() else own


def _shapes(model: Any, index: int) -> Iterator[dict[str, Any]]:
    """Describe one of the model's geoms in the viewer's terms, if it is visible."""
    kind, size = mujoco.mjtGeom(model.geom_type[index]), model.geom_size[index]
    if model.geom_group[index] >= _HIDDEN_GROUPS or not _colour(model, index)[3]:
        return
    if kind == mujoco.mjtGeom.mjGEOM_PLANE:  # the size 0 makes it an endless, chequered floor
        is_floor = model.geom_bodyid[index] == 0 and abs(model.geom_quat[index, 0]) > 0.99
        yield {"name": "Plane", "size": size * (0 if is_floor else 2)}
    elif kind in _SHAPES:
        yield {"name": _SHAPES[kind], "size": size}
    else:
        vertices, faces = _mesh(model, kind, size, model.geom_dataid[index])
        for start in range(0, len(faces), _MOST_FACES):
            used, numbers = np.unique(faces[start : start + _MOST_FACES], return_inverse=True)
            yield {"name": "Mesh", "vert": vertices[used], "face": numbers.reshape(-1, 3)}


def _mesh(model: Any, kind: Any, size: np.ndarray, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices `[V, 3]` and triangles `[F, 3]` of an ellipsoid, terrain or mesh."""
    if kind == mujoco.mjtGeom.mjGEOM_ELLIPSOID:
        around, up = np.meshgrid(np.linspace(-np.pi, np.pi, 25), np.linspace(-np.pi, np.pi, 13) / 2)
        ring = np.cos(up)
        return _surface(
            np.stack([ring * np.cos(around), ring * np.sin(around), np.sin(up)], -1), size
        )
    if kind == mujoco.mjtGeom.mjGEOM_HFIELD:
        terrain = model.hfield(number)
        x, y = np.meshgrid(*(np.linspace(-1, 1, n) for n in terrain.data.shape[::-1]))
        return _surface(np.stack([x, y, terrain.data], -1), terrain.size[:3])
    vertices = model.mesh_vert[model.mesh_vertadr[number] :][: model.mesh_vertnum[number]]
    return vertices, model.mesh_face[model.mesh_faceadr[number] :][: model.mesh_facenum[number]]


def _surface(grid: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cover a grid of points `[rows, columns, 3]` with triangles."""
    at = np.arange(grid[..., 0].size).reshape(grid.shape[:2])
    corners = [at[:-1, :-1], at[:-1, 1:], at[1:, 1:], at[:-1, :-1], at[1:, 1:], at[1:, :-1]]
    return grid.reshape(-1, 3) * scale, np.stack(corners, -1).reshape(-1, 3)
