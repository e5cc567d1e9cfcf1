"""The cause of a failed build, from outputs in the shapes that the tools give them."""
import math
import random

import pytest

from eb_pytorch.compiling import failure
from eb_pytorch.compiling.failure import Failure
from eb_pytorch.machine.disks import BUILD, TEMPORARY, Disk

TRACEBACK = 'Traceback (most recent call last):\n  File "gen.py", line 3, in <module>\n    main()\n'
OF_SETUP_PY = f"{TRACEBACK}subprocess.CalledProcessError: Command '['cmake']' returned non-zero exit status 1.\n"
BUILDS = [
    ("[1/3] Building a.o\nFAILED: lib/libtorch.so \ng++ -Werror -o lib/libtorch.so\nld: in function `f':\n"
     "a.cpp:(.text+0x5): undefined reference to `g'\ncollect2: error: ld returned 1 exit status\nninja: stopped.\n",
     ('lib/libtorch.so', "a.cpp:(.text+0x5): undefined reference to `g'", 'link')),
    (f'FAILED: [code=1] aten/Functions.h aten/More.h\npython gen.py\n{TRACEBACK}KeyError: add\nninja: stopped.\n',
     ('aten/Functions.h', 'KeyError: add', 'compile')),
    ('CMake Warning at a.cmake:1 (message):\n  no matter\n\nCMake Error at cmake/cuda.cmake:7 (message):\n  No CUDA\n\n'
     f'  at all.\nCall Stack:\n  x\n\nCMake Error at b.cmake:2 (x):\n  later\n{OF_SETUP_PY}',
     ('cmake/cuda.cmake', 'CMake Error at cmake/cuda.cmake:7 (message): No CUDA at all.', 'configure')),
    (f'{TRACEBACK}ImportError: yaml\nCMake Error at Codegen.cmake:9 (message):\n  Failed to get the list\n',
     ('Codegen.cmake', 'CMake Error at Codegen.cmake:9 (message): Failed to get the list The cause: ImportError: yaml',
      'configure')),
    (f'{TRACEBACK}RuntimeError: Missing build dependency\n',
     ('the build command', 'RuntimeError: Missing build dependency', 'configure')),
    ('[ 5%] Building a.o\na.c:1:1: error: no\nmake: *** [all] Error 2\n' + OF_SETUP_PY,
     ('the build command', 'a.c:1:1: error: no', 'compile')),
]


@pytest.mark.parametrize('output, expected', [
    ("In a.cpp:1:\na.h:2:1: warning: x\n    2 | f(\"error: \");\n\x1b[01ma.h:3:9: \x1b[31merror: \x1b[0mno 'y'\n"
     'a.h:4:1: error: z', ("a.h:3:9: error: no 'y'", 'compile')),
    ('a.cu(7): error: identifier "x" is undefined', ('a.cu(7): error: identifier "x" is undefined', 'compile')),
    ("nvcc fatal   : Unsupported gpu architecture 'compute_9'\nmore", ('nvcc fatal   : Unsupported gpu', 'compile')),
    ('ptxas error   : Entry function uses too much shared data\nmore', ('ptxas error   : Entry', 'compile')),
    ('cc1plus: out of memory allocating 65536 bytes', ('memory ran out: cc1plus: out of memory', 'memory')),
    ('a.c:1:1: fatal error: error writing to /tmp/cc.s: No space left on device', ('a.c:1:1: fatal error', 'disk')),
    ('', ('it failed, and printed nothing', 'compile'))])
def test_the_first_error_of_a_command(output, expected):
    found = failure.of_command('a', 'compile', output)
    assert (found.text[:len(expected[0])], found.kind) == expected


@pytest.mark.parametrize('line', [
    "a.cpp:(.text+0x7): relocation truncated to fit: R_X86_64_PC32 against `.bss'",
    '/usr/bin/ld: failed to convert GOTPCREL relocation; relink with --no-relax',
    "ld: lib/libtorch_cuda.so: PC-relative offset overflow in PLT entry for `_ZN2at'",
    "a.o(.text+0x7): error: relocation overflow: reference to 'b'",
    'ld.lld: error: a.o:(.text+0x7): relocation R_AARCH64_CALL26 out of range: 134217732 is not in [-134217728, 1]',
    'mold: error: a.o:(.text): relocation R_X86_64_PC32 against b out of range: 3221229572 is not in [-2147483648, 1)',
    f'{"_ZN2at" * 500}: relocation truncated to fit: R_PPC64_REL24'])
def test_an_oversized_link_gets_its_way_out(line):
    found = failure.of_command('a.so', 'link', f"ld: in `f':\n{line}\ncollect2: error: ld returned 1 exit status")
    assert line[-40:] in found.text and 'fewer compute capabilities' in found.text and len(found.text) < 800


@pytest.mark.parametrize('indent', ['', '  '], ids=['setup.py', 'pip'])
@pytest.mark.parametrize('output, expected', BUILDS)
def test_the_first_error_of_a_build(output, expected, indent):
    assert failure.of_build(''.join(indent + line for line in output.splitlines(keepends=True))) == expected


def test_any_mix_of_such_lines_gives_one_short_line():
    lines = [line for output, _ in BUILDS for line in output.splitlines()] + ['x' * 100_000, '\x1b[', '']
    for seed in range(300):
        chance = random.Random(seed)
        found = failure.of_build('\n'.join(chance.choices(lines, k=chance.randrange(30))))
        assert found.file and 0 < len(found.text) < 1000 and '\n' not in found.text, seed


@pytest.mark.parametrize('found, free, named', [
    (Failure('a', 'as: cannot write /tmp/b/a.o: No space left on device', 'disk'), (2**24, 0), [BUILD]),
    (Failure('a', '/tmp/a.s: cannot write a.o: No space left on device', 'disk'), (2**24, math.inf), [BUILD]),
    (Failure('a', 'cc: cannot write /tmp/a.s: Disk quota exceeded', 'disk'), (math.inf, math.inf), [TEMPORARY]),
    (Failure('a', 'No space left on device', 'disk'), (math.inf, math.inf), [BUILD, TEMPORARY]),
    (failure.of_command('a', 'compile', 'ptxas fatal   : Internal error: writing file'), (2**40, 2**24), [TEMPORARY]),
    (Failure('a', '/tmp/b/a.cu: nvcc fatal: Could not open output file', 'compile'), (math.inf, 0), [TEMPORARY]),
    (Failure('a', '/tmp/b/a.c: error: no', 'compile'), (math.inf, math.inf), [])])
def test_the_disk_that_was_full_is_named(found, free, named):
    disks = {BUILD: Disk('/tmp/b', free[0], not free[0]), TEMPORARY: Disk('/tmp', free[1], not free[1])}
    told = failure.with_the_disks(found, disks)
    assert [name for name in disks if f' {name} (' in told.text] == named and (told.kind == 'disk') is bool(named)
