"""What is known about particular suites: those that cannot share, and rough sizes."""
from __future__ import annotations

from functools import cache
from typing import NamedTuple

from eb_pytorch.units import GIB


class Rule(NamedTuple):
    reason: str
    suites: str
    lock: str | None = None
    """Suites with the same lock never overlap one another."""
    is_for_one_class: bool = False
    """Whether only neighbouring cases need the lock, so that the suite can still be split."""
    alone: bool = False
    builds_extensions: bool = False
    memory_bytes: int = 0
    """The memory that is reserved for the suite until it has been measured."""
    on_gpu_only: bool = False


class Traits(NamedTuple):
    """What all the rules that name a suite add up to."""
    locks: frozenset[str] = frozenset()
    alone: bool = False
    builds_extensions: bool = False
    memory_bytes: int = 0
    may_split: bool = True


RULES = (
    Rule('they listen on fixed ports', """
         distributed/test_store distributed/test_backends distributed/test_c10d_common
         distributed/rpc/test_share_memory distributed/elastic/test_control_plane distributed/tensor/test_dtensor
         distributed/_tensor/test_dtensor distributed/_composable/fsdp/test_fully_shard_logging dynamo/test_repros
         distributed/test_dist2 distributed/test_dynamo_distributed distributed/test_inductor_collectives
         distributed/test_compute_comm_reordering distributed/test_aten_comm_compute_reordering
         distributed/test_device_mesh
         """, lock='fixed ports'),
    Rule('its tests for GPUs listen on a fixed port', 'test_quantization', lock='fixed ports', on_gpu_only=True,
         is_for_one_class=True),
    Rule('they wipe and build in test/cpp_extensions', """
         test_cpp_extensions_aot_ninja test_cpp_extensions_aot_no_ninja test_autoload_enable test_autoload_disable
         cpp_extensions/libtorch_agnostic_extension/test/test_libtorch_agnostic
         cpp_extensions/python_agnostic_extension/test/test_python_agnostic cpp_extensions/test_libtorch_agnostic
         """, lock='cpp_extensions', builds_extensions=True),
    Rule('they wipe and build the same open registration extension', """
         test_openreg test_cpp_extensions_open_device_registration test_transformers_privateuse1
         """, lock='open registration', builds_extensions=True),
    Rule('it builds on every CPU of the machine, whatever MAX_JOBS says', 'test_openreg', alone=True),
    Rule('they run the same tests under other settings, so they would write the same files', """
         test_jit test_jit_legacy test_jit_profiling test_jit_disabled
         """, lock='jit'),
    Rule('they compile extensions of several files', """
         test_cpp_extensions_jit test_cpp_api_parity
         """, builds_extensions=True),
    Rule("it keeps its state in Inductor's cache, where it would switch off passes for other suites", """
         inductor/test_compiler_bisector
         """, alone=True),
    Rule("PyTorch's runner keeps them apart for their memory", """
         test_fx test_utils test_sort_and_select test_autocast test_native_mha test_module_hooks test_reductions
         test_torch test_nn nn/test_convolution nn/test_pooling test_tensor_creation_ops inductor/test_flex_attention
         """, memory_bytes=4 * GIB),
)

# The runner's name for the folder of C++ tests, which are programs in the build folder.
PROGRAMS = 'cpp/'

# A real run asks the runner, and records its answer. These are those of 2.8.0, for a plan with no such record.
WITH_SUBPROCESS = frozenset("""
    distributed/rpc/cuda/test_tensorpipe_agent distributed/rpc/test_faulty_agent distributed/rpc/test_share_memory
    distributed/rpc/test_tensorpipe_agent distributed/test_c10d_common distributed/test_c10d_gloo
    distributed/test_c10d_nccl distributed/test_c10d_spawn_gloo distributed/test_c10d_spawn_nccl
    distributed/test_c10d_spawn_ucc distributed/test_c10d_ucc distributed/test_pg_wrapper distributed/test_store
    test_cuda_nvml_based_avail test_cuda_primary_ctx test_cuda_trace
    """.split())
WITH_A_HANDLER = WITH_SUBPROCESS.union("""
    distributed/algorithms/quantization/test_quantization distributed/test_distributed_spawn doctests
    test_autoload_disable test_autoload_enable test_ci_sanity_check_fail test_cpp_extensions_aot_ninja
    test_cpp_extensions_aot_no_ninja test_cpp_extensions_open_device_registration test_openreg
    test_transformers_privateuse1
    """.split())
_STOCK_RUNS_ALONE = frozenset("""
    distributions/test_distributions functorch/test_memory_efficient_fusion inductor/test_benchmark_fusion
    inductor/test_cutlass_backend inductor/test_max_autotune test_autograd_fallback test_cpp_extensions_mtia_backend
    test_cpp_extensions_stream_and_event test_dispatch test_extension_utils test_fake_tensor test_fx_backends
    test_jit_fuser_legacy test_mobile_optimizer test_multiprocessing test_multiprocessing_spawn
    test_namedtuple_return_api test_overrides test_python_dispatch test_show_pickle test_spectral_ops test_tensorexpr
    cpp_extensions/libtorch_agnostic_extension/test/test_libtorch_agnostic inductor/test_compiler_bisector
    cpp_extensions/python_agnostic_extension/test/test_python_agnostic inductor/test_flex_attention nn/test_convolution
    nn/test_pooling test_autocast test_cpp_api_parity test_cpp_extensions_jit test_fx test_jit_disabled test_jit_legacy
    test_jit_profiling test_module_hooks test_native_mha test_nn
    test_reductions test_sort_and_select test_tensor_creation_ops test_torch test_utils
    """.split())

# Orders of magnitude on one core, model-labelled. They only have to start the long suites early.
ROUGH_SECONDS = {suite: seconds for seconds, names in {
    3600: """
        functorch/test_aotdispatch functorch/test_ops inductor/test_cpu_repro inductor/test_cpu_select_algorithm
        inductor/test_flex_attention inductor/test_flex_decoding inductor/test_torchinductor_opinfo test_decomp test_ops
        """,
    1200: """
        distributed/rpc/test_tensorpipe_agent distributed/tensor/test_dtensor_ops distributed/test_c10d_gloo
        distributed/test_distributed_spawn dynamo/test_dynamic_shapes inductor/test_aot_inductor
        inductor/test_aot_inductor_arrayref inductor/test_compile_subprocess inductor/test_torchinductor
        inductor/test_torchinductor_codegen_dynamic_shapes inductor/test_torchinductor_dynamic_shapes test_meta
        test_nestedtensor test_ops_gradients test_ops_jit test_quantization test_transformers
        """,
    400: """
        distributed/rpc/test_faulty_agent distributed/tensor/test_redistribute export/test_retraceability
        export/test_export_training_ir_to_run_decomp export/test_sparse functorch/test_vmap
        inductor/test_compiled_autograd inductor/test_cpu_cpp_wrapper test_cpp_extensions_aot_ninja
        test_cpp_extensions_aot_no_ninja test_dataloader test_modules test_ops_fwd_gradients test_proxy_tensor
        test_schema_check test_sparse test_unary_ufuncs
        """,
    100: """
        dynamo/test_misc dynamo/test_repros export/test_export export/test_serdes functorch/test_control_flow
        inductor/test_codecache inductor/test_compiled_optimizers inductor/test_fused_attention
        inductor/test_mkldnn_pattern_matcher test_autograd test_binary_ufuncs test_cpp_api_parity
        test_cpp_extensions_jit test_foreach test_fx test_jit test_jit_fuser_te test_linalg test_multiprocessing_spawn
        test_nn test_optim test_reductions test_sparse_csr test_torch test_utils
        """,
}.items() for suite in names.split()}
_ROUGH_SECONDS_BY_PREFIX = {'distributed/': 30, 'test_cpp_': 30, 'inductor/': 20, '': 10}


@cache
def traits_of(suite: str, on_gpu: bool = False) -> Traits:
    own = [rule for rule in RULES if suite in rule.suites.split() and (on_gpu or not rule.on_gpu_only)]
    return Traits(frozenset(rule.lock for rule in own if rule.lock), alone=any(rule.alone for rule in own),
                  builds_extensions=any(rule.builds_extensions for rule in own),
                  memory_bytes=max((rule.memory_bytes for rule in own), default=0),
                  may_split=all(rule.is_for_one_class for rule in own if rule.lock))


def needs_the_build_folder(suite: str) -> bool:
    return suite.startswith(PROGRAMS)


def is_distributed(suite: str) -> bool:
    return 'distributed' in suite


def stock_runs_alone(suite: str) -> bool:
    return is_distributed(suite) or suite in _STOCK_RUNS_ALONE or suite in WITH_A_HANDLER


def rough_seconds(suite: str) -> float:
    return ROUGH_SECONDS.get(suite) or next(
        seconds for prefix, seconds in _ROUGH_SECONDS_BY_PREFIX.items() if suite.startswith(prefix))


def typical_release() -> list[str]:
    """Return stand-ins for the 670 or so suites of a recent PyTorch, for advice before any run."""
    return [*ROUGH_SECONDS, *(f'{prefix}other_{number}' for prefix, count in
                              (('distributed/', 200), ('inductor/', 110), ('', 300)) for number in range(count))]
