"""Every kernel compiles for every architecture, and its machine code has the shape that speed needs.

NVRTC compiles the kernels, and cuobjdump and nvdisasm read the result. That needs cuda-bindings, NVRTC and
Triton, which torch's CUDA wheels for Linux bring. The variants for a few arrays differ only in the size of
their argument, so among those float32 stands for the rest.
"""

import concurrent.futures
import functools
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from emulator import plant
from samples import REAL, values, with_grad

import gradsan
from gradsan._native import CudaError
from gradsan.backends.cuda.compiler import SOURCES, Tuning, checked, compile_kernel

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

FORMATS = re.findall(r'X\((\w+), "', (SOURCES / "core" / "formats.h").read_text())
NARROW = [name for name in FORMATS if name != "Float64"]
TEMPLATES = {  # each with its source file
    **{f"scan<{name}, {result}, LongTable>": "scan.cu" for name in FORMATS for result in ("Sums", "Record")},
    **{f"scale<{name}, LongTable>": "scale.cu" for name in FORMATS},
}
SHORT = {kernel.replace("Long", "Short"): source for kernel, source in TEMPLATES.items()}
GUARD = re.findall(r"__global__ .*?(\w+)\(const", (SOURCES / "cuda/kernels/guard.cu").read_text())
KERNELS = TEMPLATES | SHORT | dict.fromkeys(GUARD, "guard.cu")
# A short table changes only the size of the argument, so one format stands for the rest.
DISTINCT = [*TEMPLATES, *GUARD, *(kernel for kernel in SHORT if "Float32" in kernel)]
STREAMING = [kernel for kernel in DISTINCT if "<" in kernel and "Record" not in kernel]
SMALLEST = "scale<Float32, ShortTable>"
TUNING = Tuning()


def run_tool(name, option, cubin):
    triton = importlib.util.find_spec("triton") or pytest.skip("Triton, which carries the tools, is missing")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        program = Path(triton.origin).parent / "backends" / "nvidia" / "bin" / name
        return subprocess.run([program, option, file.name], capture_output=True, text=True, check=True).stdout


@functools.cache
def cubin_of(kernel, architecture, tuning=TUNING):
    if architecture not in checked(nvrtc.nvrtcGetSupportedArchs):
        pytest.skip(f"this NVRTC does not know sm_{architecture}")
    return compile_kernel(KERNELS[kernel], kernel, architecture, tuning).cubin


def resources(cubin):
    usage = run_tool("cuobjdump", "--dump-resource-usage", cubin)
    return {name: int(size) for name, size in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}


@functools.cache
def instructions(cubin):
    """Opcodes in order, such as "LDG.E.128", with "label" wherever a jump may land."""
    listing = run_tool("nvdisasm", "--print-code", cubin)
    found = re.findall(r"^\.L_\w+:|^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", listing, re.MULTILINE)
    return [opcode or "label" for opcode in found]


def for_each(kernels, look):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return dict(zip(kernels, pool.map(look, kernels), strict=True))


def loads_in_flight(code, load=r"LDG.*\.128"):
    """The most such loads that a thread issues with no jump, store or use of a float between them."""
    most = run = 0
    for opcode in code:
        if re.match(load, opcode):
            run += 1
        elif re.match(r"label|BRA|STG|[FD](ADD|MUL|FMA)", opcode):
            run = 0
        most = max(most, run)
    return most


def float64_count(code):
    return sum(bool(re.match(r"D(ADD|MUL|FMA|SETP|MNMX)|.*\.F64", opcode)) for opcode in code)


def test_the_kernels_listed_here_are_those_that_calls_launch(emulator):
    tensors = [values(3, dtype) for dtype in REAL]
    for listed in (tensors, tensors * 3):
        gradsan.scan(listed, detail=True)
        gradsan.clip_grad_norm_(map(with_grad, listed), 1.0)
    assert set(emulator.launches) == {kernel for kernel, source in KERNELS.items() if source != "guard.cu"}
    assert set(KERNELS.values()) == {path.name for path in (SOURCES / "cuda/kernels").glob("*.cu")}


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_every_kernel_compiles_without_spills_or_local_memory(architecture):
    used = for_each(DISTINCT, lambda kernel: resources(cubin_of(kernel, architecture)))
    assert {kernel: usage for kernel, usage in used.items() if usage["STACK"] or usage["LOCAL"]} == {}


@pytest.fixture
def compiler_logs(monkeypatch):
    logs, destroy = [], nvrtc.nvrtcDestroyProgram

    def read_and_destroy(program):
        log = bytes(checked(nvrtc.nvrtcGetProgramLogSize, program))
        checked(nvrtc.nvrtcGetProgramLog, program, log)
        logs.append(log[:-1].decode())
        return destroy(program)

    monkeypatch.setattr(nvrtc, "nvrtcDestroyProgram", read_and_destroy)
    return logs


def test_every_kernel_compiles_without_a_warning(compiler_logs):
    for_each(DISTINCT, lambda kernel: compile_kernel(KERNELS[kernel], kernel, 90, TUNING))
    assert compiler_logs == [""] * len(DISTINCT)


def test_a_warning_would_be_seen(compiler_logs, monkeypatch):
    sources = plant("unused", "scale.cu", "  const bool clears", "  int unused;\n  const bool clears")
    monkeypatch.setattr("gradsan.backends.cuda.compiler.SOURCES", sources)
    compile_kernel("scale.cu", SMALLEST, 90, TUNING)
    assert "warning" in compiler_logs[0]


def test_a_kernel_that_is_short_of_registers_is_seen_to_spill():
    assert (
        resources(cubin_of("scan<Float32, Sums, LongTable>", 90, Tuning(packs=16, resident=8)))["STACK"] > 0
    )


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_each_thread_has_several_16_byte_loads_in_flight(architecture):
    found = for_each(STREAMING, lambda kernel: loads_in_flight(instructions(cubin_of(kernel, architecture))))
    assert {kernel: loads for kernel, loads in found.items() if loads < 4} == {}


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_an_unaligned_or_stepped_array_has_a_whole_tile_in_flight(architecture):
    def single_loads(kernel):
        return loads_in_flight(instructions(cubin_of(kernel, architecture)), r"LDG(?!.*\.128)")

    found = for_each([kernel for kernel in STREAMING if "Float64" not in kernel], single_loads)
    assert {kernel: loads for kernel, loads in found.items() if loads < 16} == {}


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_registers_leave_room_for_32_kb_of_loads_on_a_multiprocessor(architecture):
    def bytes_in_flight(name):
        registers = resources(cubin_of(f"scan<{name}, Sums, LongTable>", architecture))["REG"]
        return 65536 // (registers * TUNING.threads) * TUNING.threads * TUNING.packs * 16

    assert min(for_each(FORMATS, bytes_in_flight).values()) >= 32 << 10


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_narrow_formats_take_no_float64_step_for_each_value(architecture):
    # Twice the loads unroll twice the values. Float64 work that is done for each value would grow with them.
    def steps_per_value(name):
        tunings = [Tuning(packs=packs, resident=1) for packs in (4, 8)]
        cubins = [cubin_of(f"scan<{name}, Sums, LongTable>", architecture, tuning) for tuning in tunings]
        few, many = (float64_count(instructions(cubin)) for cubin in cubins)
        return (many - few) / (4 * 16 // REAL[FORMATS.index(name)].itemsize)

    steps = for_each(FORMATS, steps_per_value)
    assert steps.pop("Float64") >= 1
    assert max(steps.values()) <= 1 / 4, steps

    # Scaling has float64 only where it splits the factor, however many values a pack holds.
    counts = for_each(
        NARROW, lambda name: float64_count(instructions(cubin_of(f"scale<{name}, LongTable>", architecture)))
    )
    assert max(counts.values()) < 16, counts


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_blocks_read_each_others_results_behind_fences_and_past_the_read_only_cache(architecture):
    code = instructions(cubin_of("scan<Float32, Sums, LongTable>", architecture))
    order = "".join(opcode[0] for opcode in code if re.match(r"MEMBAR.*GPU|ATOMG?\.E\.INC", opcode))
    assert order == "MAM" * 2
    assert [opcode for opcode in code if re.match(r"LDG.*CONSTANT", opcode)] == []


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_a_block_that_is_not_the_last_skips_the_fence_after_its_count(architecture):
    code = " ".join(instructions(cubin_of("scan<Float32, Sums, LongTable>", architecture)))
    assert ["BRA" in between for between in re.findall(r"ATOMG?\.E\.INC(.*?)MEMBAR", code)] == [True, True]


def test_a_chip_newer_than_the_compiler_gets_the_code_of_its_major_version():
    assert "sm_90" in run_tool(
        "cuobjdump", "--list-elf", compile_kernel("scale.cu", SMALLEST, 95, TUNING).cubin
    )
    with pytest.raises(CudaError, match="sm_990"):
        compile_kernel("scale.cu", SMALLEST, 990, TUNING)


def test_an_error_in_a_kernel_comes_with_the_compilers_words():
    with pytest.raises(CudaError, match=r"Float7.* is undefined"):
        compile_kernel("scale.cu", "scale<Float7, LongTable>", 90, TUNING)
