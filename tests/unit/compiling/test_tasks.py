"""What a command tells of itself, and how much memory follows from that."""
from pathlib import Path

import pytest

from eb_pytorch.compiling import needs, options
from eb_pytorch.compiling.needs import Need, Needs
from eb_pytorch.compiling.tasks import Invocation, Task
from eb_pytorch.records.model import CompiledFile
from eb_pytorch.units import GIB

THREE = ' '.join(f'-gencode arch=compute_{n},code={kind}_{n}' for n, kind in (
    (70, 'sm'), (80, 'sm'), (90, 'sm'), (90, 'compute')))


@pytest.mark.parametrize('words, environment, width', [
    ('', {}, (1, 1)), (THREE, {}, (3, 1)), (f'{THREE} --threads 2', {}, (3, 2)), (f'{THREE} -t0', {}, (3, 3)),
    (f'{THREE} --threads=16', {}, (3, 3)), (f'{THREE} -t 3', {'NVCC_APPEND_FLAGS': '-t2'}, (3, 2))])
def test_how_wide_a_cuda_compile_is(words, environment, width):
    command = Invocation(f'nvcc {words} -c /src/aten/a.cu -o a.cu.o'.split(), '/src/build', environment)
    assert command.task(Path('/src')) == Task('aten/a.cu', 'build/a.cu.o', *width)


def test_a_link_reads_its_objects_also_through_a_response_file(tmp_path):
    (build := tmp_path / 'build').mkdir()
    for name, size in {'a b.o': 1, 'c.o': 10, 'd.a': 100, '../vendor.so': 1000, 'out.so': 10_000}.items():
        (build / name).write_bytes(bytes(size))
    (build / 'rsp').write_text('"a b.o" -Wl,--whole-archive,d.a')
    link = Invocation(['g++', '-o', 'out.so', '@rsp', 'c.o', f'{tmp_path}/vendor.so', '-lm'], str(build))
    assert link.task(tmp_path) == Task('build/out.so', 'build/out.so', linked_bytes=111)
    assert link.files_read() == {f'{tmp_path}/vendor.so'}


def test_a_compile_reads_what_its_dependency_file_names(tmp_path):
    (tmp_path / 'a.d').write_text('a.o : /a.c \\\n /my\\ headers/a.h gen/b.h\n\ngen/b.h:\n')
    assert Invocation('cc -MF a.d -o a.o -c /a.c'.split(), str(tmp_path)).files_read() == {
        '/a.c', '/my headers/a.h', f'{tmp_path}/gen/b.h'}


def test_the_memory_of_a_cuda_file_grows_with_its_threads():
    one, four = Task('a.cu', 'a.o', 4), Task('a.cu', 'a.o', 4, threads=4)
    new = Needs({})
    assert new.of(four).memory_bytes == 4 * new.of(one).memory_bytes == 4 * needs.kind_of('a.cu').rough_bytes
    for _ in range(2):
        new.learn(four, 40 * GIB)
    known = Needs({'a.o': CompiledFile('a.cu', 'a.o', 'compiled', 0, 1, None, 10 * GIB, architectures=4)})
    assert [new.of(one), known.of(one), known.of(four)] == [
        Need(11 * GIB, is_guess=True), Need(11 * GIB, is_guess=False), Need(44 * GIB, is_guess=True)]


def test_a_new_link_is_judged_by_its_size_and_teaches_nothing_about_compiles():
    new, large = Needs({}), Task('a.so', 'a.so', linked_bytes=2 * GIB)
    for _ in range(2):
        new.learn(large, 9 * GIB)
    assert new.of(Task('b.cpp', 'b.o')) == Needs({}).of(Task('b.cpp', 'b.o'))
    assert new.of(large._replace(linked_bytes=0)).memory_bytes < GIB < 2 * GIB < new.of(large).memory_bytes


@pytest.mark.parametrize('given, names, expected', [
    ({}, ['foss', 'ROCm'], True), ({}, ['foss', 'HIP', 'rocBLAS'], True), ({}, ['foss', 'ROCm-LLVM'], True),
    ({}, ['rfoss'], True), ({'USE_ROCM': '1'}, ['foss'], True), ({'USE_ROCM': '0'}, ['rfoss'], False),
    ({}, ['foss', 'Hipify-like', 'RocksDB'], False)])
def test_a_compile_for_rocm(given, names, expected):
    assert options.is_for_rocm(given, names) is expected
