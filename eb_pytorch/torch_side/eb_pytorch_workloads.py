"""The workloads of `eb-pytorch bench`, and the process that times them with the torch that this Python imports.

usage: eb_pytorch_workloads.py THREADS [--gpu]

Its first answer has torch's features and the names of the workloads. It then reads one name from each line of its
input, and answers with the seconds of one call of that workload, or with its error. Each answer is a line of JSON.
"""
from __future__ import annotations

import ctypes
import importlib
import json
import os
import signal
import sys
import time
from functools import cache
from statistics import median
from typing import Any, Callable

# Raise it when a workload changes, so that old timings are not compared with new ones.
VERSION = 1
MARK, ON_THE_GPU = 'BENCH: ', 'GPU: '
SAMPLE_SECONDS = 0.02
_LIBC, _PR_SET_PDEATHSIG = ctypes.CDLL(None), 1
Call = Callable[[], object]


class Workloads:
    """Each method prepares the tensors of one workload, and returns the call that is timed."""

    def __init__(self, torch: Any, device: str) -> None:
        self._torch, self._nn, self._device = torch, torch.nn, device
        self._batches = 1 if device == 'cpu' else 32  # enough to keep a GPU busy

    def large_matrix_product(self) -> Call:
        left, right = self._random(512 * self._batches, 768), self._random(768, 768)
        return lambda: left @ right

    def small_matrix_products(self) -> Call:
        matrices = self._random(512 * self._batches, 32, 32)
        return lambda: matrices @ matrices

    def linear_layer_on_4_rows(self) -> Call:
        return self._inference(self._nn.Linear(1024, 1024), self._random(4, 1024))

    def matrix_times_vector(self) -> Call:
        matrix, vector = self._random(1024 * self._batches, 1024), self._random(1024)
        return lambda: matrix @ vector

    def convolution(self) -> Call:
        return self._inference(self._nn.Conv2d(64, 64, 3, padding=1), self._random(4 * self._batches, 64, 28, 28))

    def attention(self) -> Call:
        heads = self._random(2 * self._batches, 8, 192, 64)
        return lambda: self._nn.functional.scaled_dot_product_attention(heads, heads, heads)

    def tanh_exp_and_log(self) -> Call:
        values, results = self._random(2**18 * self._batches), self._random(2**18 * self._batches)
        return lambda: self._torch.tanh(values, out=results).exp_().log_()

    def softmax_and_layer_norm(self) -> Call:
        rows = self._random(256 * self._batches, 1024)
        return lambda: self._nn.functional.layer_norm(rows.softmax(1), [1024])

    def add_multiply_and_sum(self) -> Call:
        values, results = self._random(2**18 * self._batches), self._random(2**18 * self._batches)
        return lambda: self._torch.add(values, values, out=results).mul_(values).sum()

    def fft(self) -> Call:
        signals = self._random(128 * self._batches, 2048)
        return lambda: self._torch.fft.irfft(self._torch.fft.rfft(signals))

    def linear_solve(self) -> Call:
        matrix, right_sides = self._random(384, 384), self._random(384, 16)
        return lambda: self._torch.linalg.solve(matrix, right_sides)

    def singular_values(self) -> Call:
        matrix = self._random(128, 128)
        return lambda: self._torch.linalg.svd(matrix)

    def transformer_inference(self) -> Call:
        return self._inference(*self._transformer())

    def transformer_training_step(self) -> Call:
        return self._training_step(*self._transformer())

    def cnn_inference(self) -> Call:
        return self._inference(*self._cnn())

    def cnn_training_step(self) -> Call:
        return self._training_step(*self._cnn())

    def _random(self, *shape: int) -> Any:
        return self._torch.randn(*shape).to(self._device)

    def _transformer(self) -> tuple[Any, Any]:
        layers = (self._nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, activation='gelu', batch_first=True)
                  for _ in range(2))
        return self._nn.Sequential(*layers), self._random(4 * self._batches, 64, 128)

    def _cnn(self) -> tuple[Any, Any]:
        nn, layers = self._nn, []
        for before, after in ((3, 32), (32, 64), (64, 64)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10)), self._random(8 * self._batches, 3, 32, 32)

    def _inference(self, model: Any, batch: Any) -> Call:
        model.to(self._device).eval().requires_grad_(False)
        return lambda: model(batch)

    def _training_step(self, model: Any, batch: Any) -> Call:
        weights = list(model.to(self._device).parameters())

        def step() -> None:  # not with torch.optim, which takes seconds to import
            gradients = self._torch.autograd.grad(model(batch).square().mean(), weights)
            with self._torch.no_grad():
                for weight, gradient in zip(weights, gradients):
                    weight.sub_(gradient, alpha=1e-6)

        return step


METHODS = {name.replace('_', ' ').replace('cnn', 'CNN').replace('fft', 'FFT'): name
           for name in vars(Workloads) if not name.startswith('_')}


@cache
def _prepared(torch: Any, name: str) -> Call:
    """Return the call of a workload, warmed up. On a GPU, it waits for the result."""
    torch.manual_seed(0)
    is_on_the_gpu = name.startswith(ON_THE_GPU)
    call = getattr(Workloads(torch, 'cuda' if is_on_the_gpu else 'cpu'), METHODS[name.removeprefix(ON_THE_GPU)])()
    whole: Call = (lambda: (call(), torch.cuda.synchronize())) if is_on_the_gpu else call
    whole()
    return whole


def _seconds_of_one(call: Call) -> float:
    """Return the median of several calls, which leaves out those that another process has interrupted."""
    moments = [time.perf_counter()]
    while moments[-1] - moments[0] < SAMPLE_SECONDS:
        call()
        moments.append(time.perf_counter())
    return median(after - before for before, after in zip(moments, moments[1:]))


def _answer(**fields: object) -> None:
    print(f'\n{MARK}{json.dumps({**fields, "cpu_seconds": time.process_time()})}', flush=True)


def _serve(threads: int, may_use_a_gpu: bool) -> None:
    torch = importlib.import_module('torch')
    torch.set_num_threads(threads)
    has_a_gpu = may_use_a_gpu and torch.cuda.is_available()
    _answer(features=importlib.import_module('eb_pytorch_features').of_torch(torch, has_a_gpu),
            names=[*METHODS, *(ON_THE_GPU + name for name in METHODS if has_a_gpu)])
    for line in sys.stdin:
        try:
            _answer(seconds=_seconds_of_one(_prepared(torch, line.strip())))
        except Exception as error:
            _answer(error=f'{type(error).__name__}: {error}')


def end_with_the_parent() -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == '__main__':
    # This process is stopped between its turns, and would then not notice that its input has ended.
    end_with_the_parent()
    sys.path.append(os.path.dirname(__file__))  # which PYTHONSAFEPATH leaves out
    _serve(int(sys.argv[1]), '--gpu' in sys.argv)
