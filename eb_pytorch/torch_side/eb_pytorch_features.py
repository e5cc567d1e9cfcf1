"""How a torch was built, and which libraries it has really loaded. Each feature is a short text.

A feature that this torch cannot tell is left out.
"""
from __future__ import annotations

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

VERSION, FOLDER, BUILD_TYPE = 'version', 'folder', 'build type'
BLAS, BLAS_LOADED, BLAS_FILE, BLAS_THREADS = 'BLAS built for', 'BLAS loaded', 'BLAS file', 'OpenBLAS threads'
LAPACK, LAPACK_FILE, ONEDNN, MKL, ACL = 'LAPACK', 'LAPACK file', 'oneDNN', 'MKL', 'ACL'
VECTORS, VECTORS_OF_THE_CPU, VECTORS_SETTING = 'vector instructions', 'best of the CPU', 'ATEN_CPU_CAPABILITY'
THREADS, OPENMP, DISTRIBUTED = 'threads', 'OpenMP runtimes', 'distributed back ends'
CUDA, ARCHITECTURES, CUDNN, NCCL, MAGMA = 'CUDA', 'CUDA architectures', 'cuDNN', 'NCCL', 'MAGMA'
FLASH_ATTENTION, EFFICIENT_ATTENTION = 'flash attention', 'memory-efficient attention'
YES, NO, NONE, PTHREADS, ON_OPENMP = 'yes', 'no', 'none', 'pthreads', 'OpenMP'
SEPARATOR = ', '

# A function that only this BLAS has. FlexiBLAS is first, as its back end may be one of the others.
_MARKS = {'FlexiBLAS': 'flexiblas_current_backend', 'MKL': 'MKL_Get_Version_String',
          'OpenBLAS': 'openblas_get_parallel', 'BLIS': 'bli_info_get_version_str', 'NVPL': 'nvpl_blas_get_version',
          'ArmPL': 'armplversion'}
_BUILT_FOR = {'flexi': 'FlexiBLAS', 'mkl': 'MKL', 'open': 'OpenBLAS', 'blis': 'BLIS', 'flame': 'BLIS', 'nvpl': 'NVPL'}
# The flags in /proc/cpuinfo that PyTorch wants for each set of its kernels, best first.
_CPU_FLAGS = {'AVX512': {'avx512vl', 'avx512bw', 'avx512dq', 'fma'}, 'AVX2': {'avx2', 'fma'}}


def of_torch(torch: Any, on_a_gpu: bool) -> dict[str, str]:
    """Return the features. With `on_a_gpu`, the attention kernels are tried too."""
    torch.ones(64, 64) @ torch.ones(64, 64)  # a BLAS may load its back end at the first call
    shown = torch.__config__.show()
    blas = _library_with(torch, 'sgemm_')
    questions: dict[str, Callable[[], object]] = {
        VERSION: lambda: torch.__version__,
        FOLDER: lambda: os.path.dirname(os.path.realpath(torch.__file__)),
        BUILD_TYPE: lambda: _found(r'BUILD_TYPE=(\w+)', shown),
        BLAS: lambda: _built_for(shown),
        BLAS_LOADED: lambda: _kind_of_blas(blas) if blas else _built_in_blas(torch, shown),
        BLAS_FILE: lambda: blas,
        BLAS_THREADS: lambda: blas and _threads_of_openblas(blas),
        LAPACK: lambda: torch._C.has_lapack,
        LAPACK_FILE: lambda: _library_with(torch, 'sgetrf_') if torch._C.has_lapack else None,
        MKL: lambda: torch.backends.mkl.is_available() and (_found(r'Library Version ([\d.]+)', shown) or YES),
        ONEDNN: lambda: torch.backends.mkldnn.is_available() and (_found(r'DNN v([\d.]+)', shown) or YES),
        ACL: lambda: has_acl(torch) if os.uname().machine == 'aarch64' else None,
        VECTORS: lambda: _found(r'CPU capability usage: (.+)', shown),
        VECTORS_OF_THE_CPU: _best_of_the_cpu,
        VECTORS_SETTING: lambda: os.environ.get(VECTORS_SETTING) or None,
        THREADS: lambda: _found(r'ATen parallel backend: (.+)', torch.__config__.parallel_info()),
        OPENMP: lambda: [file for file in _loaded_files() if re.match(r'lib(g|i|nv)?omp5?[-.]', Path(file).name)],
        DISTRIBUTED: lambda: [name for name in ('gloo', 'mpi', 'nccl', 'ucc') if _has_back_end(torch, name)],
        CUDA: lambda: torch.version.cuda or False,
    }
    if torch.version.cuda:
        questions.update({
            ARCHITECTURES: lambda: torch._C._cuda_getArchFlags().split(),
            CUDNN: lambda: torch.backends.cudnn.is_available() and torch.backends.cudnn.version(),
            NCCL: lambda: hasattr(torch._C, '_nccl_version') and '.'.join(map(str, torch.cuda.nccl.version())),
            # PyTorch 2.1 says no until it has used a GPU.
            MAGMA: lambda: getattr(torch._C, '_has_magma', torch.cuda.has_magma or None),
            FLASH_ATTENTION: lambda: torch.backends.cuda.is_flash_attention_available(),
            EFFICIENT_ATTENTION: lambda: _runs_efficient_attention(torch) if on_a_gpu else None})
    features = {}
    for name, ask in questions.items():
        with suppress(Exception):  # each release of torch lacks some of these functions
            if (answer := ask()) is not None:
                features[name] = _as_text(answer)
    return features


def has_acl(torch: Any) -> bool:
    """Return whether the Arm Compute Library is compiled in. Before PyTorch 2.3, this may raise."""
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_acl_supported())


def _as_text(answer: object) -> str:
    if isinstance(answer, list):
        return SEPARATOR.join(answer) or NONE
    return YES if answer is True else NO if answer is False else str(answer)


def _found(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1].strip() if match else None


def _built_for(configuration: str) -> str:
    word = _found(r'BLAS_INFO=(\w+)', configuration) or NONE
    return _BUILT_FOR.get(word.lower(), word)


def _built_in_blas(torch: Any, configuration: str) -> str | None:
    """Return the BLAS of a torch in whose process no library offers one."""
    return 'MKL' if torch.backends.mkl.is_available() else NONE if _built_for(configuration) == NONE else None


def _mappings() -> list[tuple[range, str]]:
    lines = re.findall(r'(?m)^(\w+)-(\w+) [^/\n]*(/.*)', os.fsdecode(Path('/proc/self/maps').read_bytes()))
    return [(range(int(start, 16), int(end, 16)), file) for start, end, file in lines]


def _loaded_files() -> list[str]:
    return sorted({file for _, file in _mappings()})


def _library_with(torch: Any, function: str) -> str | None:
    """Return the file from which torch gets this function. As in the linker, a preloaded library comes first."""
    for scope in (None, torch._C.__file__):
        with suppress(OSError, AttributeError):
            address = ctypes.cast(getattr(ctypes.CDLL(scope), function), ctypes.c_void_p).value
            return next((file for addresses, file in _mappings() if address in addresses), None)
    return None


def _kind_of_blas(file: str) -> str:
    library, name = ctypes.CDLL(file), Path(file).name
    kind = next((kind for kind, mark in _MARKS.items() if hasattr(library, mark)), name)
    if kind != 'FlexiBLAS':
        return 'MKL' if name.startswith('libmkl') else kind
    back_end = ctypes.create_string_buffer(256)
    library.flexiblas_current_backend(back_end, ctypes.c_size_t(len(back_end)))
    return f'FlexiBLAS over {os.fsdecode(back_end.value)}'


def _threads_of_openblas(file: str) -> str | None:
    back_ends = [other for other in _loaded_files() if Path(other).name.startswith('libflexiblas_')]
    for library in map(ctypes.CDLL, (file, *back_ends)):
        if hasattr(library, _MARKS['OpenBLAS']):
            return (NONE, PTHREADS, ON_OPENMP)[library.openblas_get_parallel()]
    return None


def _best_of_the_cpu() -> str | None:
    flags = set((_found(r'(?m)^flags\s*: (.+)', Path('/proc/cpuinfo').read_text()) or '').split())
    return next((name for name, needed in _CPU_FLAGS.items() if needed <= flags), None)


def _has_back_end(torch: Any, name: str) -> bool:
    return bool(torch.distributed.is_available() and getattr(torch.distributed, f'is_{name}_available', bool)())


def _runs_efficient_attention(torch: Any) -> bool:
    """No function of torch tells whether this kernel is compiled in. Another error means that it is not known."""
    heads = torch.ones(1, 2, 64, 64, device='cuda')
    try:
        torch.ops.aten._scaled_dot_product_efficient_attention(heads, heads, heads, None, False)
    except RuntimeError as error:
        if 'not enabled for build' not in str(error):
            raise
        return False
    return True
