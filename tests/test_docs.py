"""The manual's Python blocks run, its links lead somewhere, and it leaves out no public name or option.

A page's blocks run in order, as one script. A name that they use and do not define comes from PRELUDE.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import os
import pkgutil
import re
import sys
from collections import Counter
from pathlib import Path
from types import FunctionType, SimpleNamespace
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

import pytest
import torch
from launcher import run_on_ranks
from markdown_it import MarkdownIt

import gradsan

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]

ON_RANKS = ["docs/ranks.md"]
NEEDS_GPU = "torch.cuda.graph("  # blocks that hold this run only where there is one

# Each statement runs only when a name that it binds is wanted. `device` and `folder` are given.
PRELUDE = """
import json, math, torch, gradsan, lightning, transformers, accelerate
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.distributed.algorithms import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from oracle import assert_matches, assert_same_bits, figures, repaired
from samples import values

def new_model():
    made = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8)).to(device)
    made(torch.randn(4, 8, device=device)).square().mean().backward()
    return made

model = new_model()
network = stage = new_model()
optimizer = gradsan.guard(torch.optim.AdamW(model.parameters()), model)
stage_optimizer = torch.optim.AdamW(stage.parameters())
loader = list(torch.randn(3, 4, 8, device=device))
warm_up = uneven_loader = loader
batch = static_batch = loader[0]
graph = torch.cuda.CUDAGraph()
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("pp",))
args = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
accelerator = accelerate.Accelerator(cpu=True)

def loss_of(batch):
    return model(batch).square().mean()

def train_step(batch):
    optimizer.zero_grad()
    loss_of(batch).backward()
    optimizer.step()
"""


def statements_by_name(source):
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                alone = type(node)(**{**vars(node), "names": [alias]})
                found[alias.asname or alias.name] = alone
        else:
            names = [node.name] if isinstance(node, ast.FunctionDef) else [name.id for name in node.targets]
            found.update(dict.fromkeys(names, node))
    return found


SUPPLIES = statements_by_name(PRELUDE)


def run(statement, filename, namespace):
    for node in ast.walk(statement):
        wanted = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        if wanted and node.id not in namespace and node.id in SUPPLIES:
            run(SUPPLIES[node.id], "<prelude>", namespace)
    exec(compile(ast.Module([statement], []), filename, "exec"), namespace)


def tokens_of(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))


def python_blocks(path):
    """Each padded, so that a traceback gives the page's own line."""
    fences = (token for token in tokens_of(path) if token.type == "fence")
    return ["\n" * (fence.map[0] + 1) + fence.content for fence in fences if fence.info in ("python", "py")]


def run_page(path, folder, device="cpu"):
    torch.manual_seed(0)
    namespace = {"__name__": "page", "device": device, "folder": str(folder)}
    for block in python_blocks(path):
        if (NEEDS_GPU in block) == (device == "cuda"):
            for statement in ast.parse(block, str(path)).body:
                run(statement, str(path), namespace)
    for name, value in list(namespace.items()):
        if name.startswith("test_"):  # an example of a test, which takes the `backend` fixture
            value(SimpleNamespace(name="cpu", device="cpu", put=torch.clone))


def pages_with(text):
    return [page for page in PAGES if any(text in block for block in python_blocks(ROOT / page))]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):  # the trainers keep settings there, and in a singleton
        yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("page", pages_with(""))
def test_python_blocks_run(page, tmp_path):
    if page in ON_RANKS:
        run_on_ranks(2, run_page, ROOT / page, tmp_path)
    else:
        run_page(ROOT / page, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("page", pages_with(NEEDS_GPU))
def test_python_blocks_that_need_a_gpu_run(page, tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        run_page(ROOT / page, tmp_path, "cuda")
    torch.cuda.synchronize()


def test_mistake_in_a_block_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Title\n\n```python\nstats = gradsan.scan(batch)\nstats.nans\n```\n")
    with pytest.raises(AttributeError, match="nans") as caught:
        run_page(page, tmp_path)
    assert [entry.lineno + 1 for entry in caught.traceback if entry.path == page] == [5]


def anchors_of(path):
    """As GitHub makes them of headings."""
    tokens, seen = tokens_of(path), Counter()
    for opening, heading in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def links_of(path):
    for block in tokens_of(path):
        for token in [block, *(block.children or ())]:
            yield from filter(None, [token.attrGet("href"), token.attrGet("src")])
            if token.type.startswith("html"):
                yield from re.findall(r'(?:href|src)="([^"]*)"', token.content)


def broken_links(path):
    for link in links_of(path):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = path.parent / unquote(parts.path) if parts.path else path
        needs_anchor = parts.fragment and target.suffix == ".md"
        if not target.exists() or (needs_anchor and unquote(parts.fragment) not in anchors_of(target)):
            yield link


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_resolve(page):
    assert list(broken_links(ROOT / page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `wait=False` mode\n\n[a](#the-waitfalse-mode) [b](page.md#mode) ![c](gone.png)\n\n"
        '| x |\n| - |\n| [d](gone.md) |\n\n<img src="lost.png">\n'
    )
    assert list(broken_links(page)) == ["page.md#mode", "gone.png", "gone.md", "lost.png"]


PUBLIC = [
    *(f"gradsan:{name}" for name in gradsan.__all__ if name != "__version__"),
    "gradsan.integrations.lightning:GuardCallback",
    "gradsan.integrations.transformers:GuardCallback",
    # What a guard's `last`, `counts` and `history` return.
    "gradsan.guarding.report.step_report:StepReport",
    "gradsan.guarding.findings:Counts",
    "gradsan.guarding.report.history:History",
]


def own_docstring(thing):
    """Not one that is inherited, or that `dataclass` made of the signature."""
    text = thing.__doc__ or ""
    return "" if inspect.isclass(thing) and text.startswith(f"{thing.__name__}(") else text


def undocumented(thing):
    """The names that `help(thing)` does not explain. A field or an argument counts as explained if named."""
    text = own_docstring(thing)
    missing = [] if text else [thing.__name__]
    if inspect.isclass(thing):
        # The trainers' hooks are for the trainer to call, and it documents them.
        is_callback = thing.__name__ == "GuardCallback"
        kinds = property, functools.cached_property, classmethod, staticmethod, FunctionType
        for name, member in ({"guard": thing.guard} if is_callback else vars(thing)).items():
            if isinstance(member, kinds) and not member.__doc__:
                missing.append(name)
        named = inspect.signature(thing).parameters if is_callback or dataclasses.is_dataclass(thing) else ()
    else:
        named = inspect.signature(thing).parameters
    missing += [name for name in named if not re.search(rf"\b{name}\b", text)]
    return [name for name in missing if not name.startswith("_")]


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_and_member_has_a_docstring_of_its_own(name):
    assert undocumented(pkgutil.resolve_name(name)) == []


def test_missing_docstrings_are_found():
    @dataclasses.dataclass
    class Bare(dict):
        size: int

        def keys(self): ...

        @property
        def total(self): ...

        def _private(self): ...

    assert undocumented(Bare) == ["Bare", "keys", "total", "size"]


def test_the_reference_lists_each_option_of_the_guard_with_its_default():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    section = page.partition("## Guard options")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| (?:`(.+?)` )?\|", section, re.MULTILINE))
    assert {
        name: ast.literal_eval(text) if text else inspect.Parameter.empty for name, text in listed.items()
    } == {name: option.default for name, option in inspect.signature(gradsan.guard).parameters.items()}
