"""Where programs run: the compile cache, the device mesh, and several processes."""

import ctypes
import functools
import inspect
import os
import platform
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.experimental
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from fmd_jax import files

COMPILE_CACHE_BYTES = 500_000_000
_THREADS = min(os.process_cpu_count() or 1, 8)
# A program for training holds some 100 MB. So many serve the fits that run side by side, or the stages of one.
TRAININGS_KEPT = max(_THREADS, 2) + 1

_JAXLIB = tuple(map(int, jax.lib.__version__.split(".")[:2]))
# Each speeds up a CPU, in the releases of jaxlib where it was measured. An unknown name would be an error.
_SPEEDUPS = (
    ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT", (0, 10), (0, 12)),
    ("xla_cpu_prefer_vector_width", 512, (0, 7), (0, 12)),
    ("xla_cpu_use_fusion_emitters", False, (0, 10), (0, 10)),
    ("xla_backend_optimization_level", 2, (0, 12), (0, 12)),
)
# One seed must give one model. A GPU would add up gradients in any order, and pick kernels by timing them.
_REPEATABLE = (
    ("xla_gpu_exclude_nondeterministic_ops", True, (0, 7), (0, 12)),
    ("xla_gpu_autotune_level", 0, (0, 7), (0, 12)),
    ("xla_gpu_enable_triton_gemm", False, (0, 7), (0, 12)),
)
_COMPILER_OPTIONS = {name: value for name, value, first, last in _SPEEDUPS + _REPEATABLE if first <= _JAXLIB <= last}
# Before JAX 0.8 this was experimental.
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # type: ignore[union-attr]


def key(seed: ArrayLike) -> PRNGKeyArray:
    """A key that does not depend on the user's default PRNG implementation."""
    return jax.random.key(seed, impl="threefry2x32")


def _return_free_memory() -> None:
    """Compiling frees hundreds of megabytes, which glibc would keep for the one thread that used them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def program(*static: str, kept: int = 128) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` with the named static arguments, for a whole program that the host calls.

    It runs in 32 bits, products included: an accelerator's default would round their inputs to three digits.
    Compiled code is `kept` for so many of the latest values of the static arguments.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        places = [i for i, name in enumerate(inspect.signature(function).parameters) if name in static]
        traced: set[int] = set()  # The threads whose present call has had to compile.

        @functools.lru_cache(kept)
        def compiled(unoptimised: bool, *_: Any) -> Callable[..., Any]:
            # JAX keeps code for as long as its function lives, so each gets a function of its own.
            @functools.wraps(function)
            def own(*arguments: Any) -> Any:
                traced.add(threading.get_ident())
                return function(*arguments)

            options = _COMPILER_OPTIONS | ({"xla_backend_optimization_level": 0} if unoptimised else {})
            return jax.jit(own, static_argnums=places, compiler_options=options)

        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            unoptimised = jax.config.read("jax_disable_most_optimizations")  # Our options would override it.
            with enable_x64(False), jax.default_matmul_precision(None if on_cpu() else "float32"):
                result = compiled(unoptimised, *(arguments[i] for i in places))(*arguments)
            if threading.get_ident() in traced:
                traced.remove(threading.get_ident())
                _return_free_memory()
            return result

        return run

    return decorate


def enable_compile_cache() -> None:
    """Keep compiled programs between runs. This changes the whole process, so the library never calls it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder() / "programs"))
        jax.config.update("jax_compilation_cache_max_size", COMPILE_CACHE_BYTES)
        # Each new entry makes JAX look through all the others, so the many tiny programs stay out.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def mesh(devices: Sequence[jax.Device]) -> Mesh:
    """One axis, "batch", over `devices`."""
    return Mesh(np.array(devices), ("batch",), axis_types=(AxisType.Auto,))


def replicate(tree: PyTree, over: Mesh) -> PyTree:
    """A copy of host arrays on every device of the mesh, which may span processes."""
    sharding = NamedSharding(over, PartitionSpec())
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), tree)


def split_batch(tree: PyTree, over: Mesh, axis: int = 0) -> PyTree:
    """Inside `jit`, give each device its share of `axis`; XLA adds the reductions that this needs."""
    if over.size == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(over, PartitionSpec(*[None] * axis, "batch")))


@functools.cache
def local_mesh() -> Mesh:
    """The devices of this process, which sampling uses."""
    return mesh(jax.local_devices())


def is_writer() -> bool:
    """Whether this process is the one that writes files."""
    return jax.process_index() == 0


def on_cpu() -> bool:
    """Whether there is no accelerator, so that work should come in cache-sized pieces."""
    return jax.default_backend() == "cpu"


def divisible(batch: int) -> int:
    """The least batch size from `batch` up that all devices can share."""
    return -(-batch // jax.device_count()) * jax.device_count()


def shared_out(tree: PyTree) -> PyTree:
    """Host arrays with their first axis split over the local devices. A program takes them to one much faster."""
    if local_mesh().size == 1:
        return tree
    return jax.device_put(tree, NamedSharding(local_mesh(), PartitionSpec("batch")))


def keys(rng: np.random.Generator, count: int) -> list[PRNGKeyArray]:
    """Independent keys, made without compiling anything."""
    bits: Any = rng.integers(2**32, size=(count, 2), dtype="u4")
    return [jax.random.wrap_key_data(x, impl="threefry2x32") for x in bits]


def map_chunks(
    function: Callable[..., PyTree], rng: np.random.Generator, rows: tuple[PyTree, ...], size: int
) -> PyTree:
    """`function(key, *chunk)` on chunks of `size` rows for each local device, joined on the host.

    The last chunk repeats its last row, so that every call has one shape.
    """
    count, size = len(jax.tree.leaves(rows)[0]), size * local_mesh().size

    def run(first: int, key: PRNGKeyArray) -> PyTree:
        chosen = np.minimum(np.arange(first, first + size), count - 1)
        return jax.device_get(function(key, *shared_out(jax.tree.map(lambda x: x[chosen], rows))))

    calls = list(zip(range(0, count, size), keys(rng, -(-count // size)), strict=True))
    # The first call compiles. After it, a thread for each core beats XLA's threads within small programs.
    parts = [run(*calls[0])]
    with ThreadPoolExecutor(worker_count()) as pool:
        parts += pool.map(lambda call: run(*call), calls[1:])
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *parts)


def worker_count() -> int:
    """Host threads that may run programs side by side; programs that span devices must take turns."""
    return 1 if local_mesh().size > 1 else _THREADS if on_cpu() else 2
