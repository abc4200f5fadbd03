"""Write, judge, mend and compile a program that checks itself, as a decoder does."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from inlay import resources
from inlay.backends.registry import loader_for
from inlay.backends.toolchain import Compiled, Toolchain
from inlay.bundle.draft import Draft
from inlay.bundle.manifest import Manifest, StoredJudgement
from inlay.program import Program


def build_self_checked(program: Program, toolchain: Toolchain, draft: Draft, write: Callable[[], Manifest]) -> Compiled:
    """`write` puts the program's portable files in the draft. Only the bundle that is kept needs the compiler."""
    check = program.self_check
    assert check is not None
    assert program.layers is not None
    manifest = write()
    compiles_here = manifest.backend not in toolchain.compiled_on_device
    loader = loader_for(draft.as_bundle(manifest))
    compiled = None
    # One binary is a small model's, and leaves a core and memory free. A bundle that then falls short has been compiled
    # for nothing, so this is only for those that seldom do.
    if compiles_here and check.seldom_fails and len(manifest.binaries) == 1 and resources.cores() > 1:
        with ThreadPoolExecutor(1) as pool:
            judging = pool.submit(check.judge, loader)
            compiled = toolchain.compile(draft, manifest, {})
        judgement = judging.result()
    else:
        judgement = check.judge(loader)

    while judgement.is_a_fault and check.mend(program):
        compiled = None
        draft.clear()
        program.layers.quantize(draft)
        manifest = write()
        judgement = check.judge(loader_for(draft.as_bundle(manifest)))

    repairs = tuple(check.repairs)
    program.judged_tokens = check.tokens
    del check  # It holds the float model's logits, and the compiler needs the memory.
    program.self_check = None
    if compiled is None:
        compiled = toolchain.compile(draft, manifest, {}) if compiles_here else Compiled(manifest)
    changes = compiled.manifest.changes.changed(repairs=repairs)
    return replace(
        compiled, manifest=compiled.manifest.changed(judgement=StoredJudgement.of(judgement), changes=changes)
    )
