"""Refuse a context binary that this machine cannot load, before the vendor's library can crash on it."""

from __future__ import annotations

from inlay.backends.qnn import machine, provider
from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.results import Place


def check_binaries(bundle: Bundle, place: Place) -> None:
    manifest = bundle.manifest
    if manifest.compiled is None or not manifest.binaries:
        return
    source = bundle.folder if manifest.size("portable") else "BUNDLE"
    again = "" if manifest.size("portable") else " on the bundle that this was exported from, and export it again"
    built, installed = manifest.compiled.tools.get("qnn"), provider.tool_versions()["qnn"]
    if built != installed:
        package = manifest.compiled.tools.get("onnxruntime-qnn")
        raise InputError(
            f"{bundle.folder} was compiled with QNN {built}, and this installation has QNN {installed}.",
            f"install onnxruntime-qnn {package}, or run `inlay compile {source}`{again}",
        )
    chip = machine.this_chip(manifest.hexagon) if place == "device" else None
    if chip and chip.soc_model != manifest.hexagon.soc_model:
        raise InputError(
            f"{bundle.folder} was compiled for {manifest.hexagon.name}, and this machine is a {chip.name}.",
            f"run `inlay compile {source} --target {chip.name}`{again}",
        )
    if manifest.compiled.soc_model not in (None, manifest.hexagon.soc_model):
        raise InputError(
            f"{bundle.folder} names {manifest.hexagon.name} as its target, and was compiled for another chip.",
            f"run `inlay compile {source}`{again}",
        )
