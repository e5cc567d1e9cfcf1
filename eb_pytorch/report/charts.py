"""The pictures of the HTML pages, as SVG whose bars have tooltips."""
from __future__ import annotations

import io
import warnings
import xml.etree.ElementTree as ET
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from eb_pytorch import units
from eb_pytorch.analysis.compare import Comparison
from eb_pytorch.bench.results import Result
from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile, Run
from eb_pytorch.report.of_speed import place_of
from eb_pytorch.report.timeline import merged, of_files, of_suites
from eb_pytorch.torch_side.eb_pytorch_workloads import ON_THE_GPU

BLUE, RED, GREEN, GREY, ORANGE, PURPLE = '#4878a8', '#c8443c', '#3c9064', '#a0a4a8', '#e09c3c', '#8860a8'
TEAL = '#3c8c9c'
_COLOURS = {model.PASSED: BLUE, model.FAILED: RED, model.KILLED: PURPLE, model.TIMEOUT: ORANGE,
            model.COMPILED: TEAL, model.CACHED: GREEN, model.STOPPED: ORANGE}
_STYLE: Any = {'svg.fonttype': 'none', 'text.parse_math': False, 'font.size': 9, 'axes.spines.top': False,
               'axes.spines.right': False}
_WIDTH_INCHES, _CHARACTERS_ACROSS, _MOST_WATERFALL_BARS = 11, 165, 10


class _Picture:
    """A matplotlib figure that keeps a tooltip for each bar, and adds them to its SVG."""

    def __init__(self, name: str, height: float) -> None:
        self.figure = Figure(figsize=(_WIDTH_INCHES, height), layout='constrained')
        self._name = name
        self._tooltips: dict[str, str] = {}

    def bar(self, axes: Any, row: float, start: float, length: float, colour: str, tooltip: str) -> str:
        identifier = f'{self._name}-bar-{len(self._tooltips)}'
        self._tooltips[identifier] = units.printable(tooltip)
        darker = [0.7 * part for part in to_rgb(colour)]  # the edge keeps the hue, as a short bar is all edge
        axes.add_artist(Rectangle((start, row - 0.42), length, 0.84, facecolor=colour, edgecolor=darker,
                                  linewidth=0.5, gid=identifier))
        return identifier

    def svg(self) -> str:
        output = io.StringIO()
        self.figure.savefig(output, format='svg', metadata=dict.fromkeys(('Creator', 'Date', 'Format', 'Type')))
        root = ET.fromstring(output.getvalue())
        for element in list(root.iter()):
            element.tag = element.tag.rpartition('}')[2]  # inside HTML, SVG needs no namespaces
            element.attrib = {key.rpartition('}')[2]: value for key, value in element.attrib.items()}
            if tooltip := self._tooltips.get(element.get('id', '')):
                ET.SubElement(element, 'title').text = tooltip
        root.attrib = {'viewBox': root.attrib['viewBox'], 'role': 'img', 'aria-label': self._name}
        return ET.tostring(root, encoding='unicode')


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter('ignore')  # matplotlib warns of glyphs that it lacks, but the browser draws the text
        yield


def _time_unit(longest: float) -> tuple[float, str]:
    return (3600, 'hours') if longest > 3 * 3600 else (60, 'minutes') if longest > 300 else (1, 'seconds')


@_style()
def timeline(run: Run, files: Sequence[CompiledFile], name: str, longest: float) -> str:
    """Draw the run's steps, files and suites above its CPU and memory use, as SVG.

    The time axis ends at `longest` seconds, so that two runs can share a scale.
    """
    compiled, suites = merged(of_files(files), longest / _CHARACTERS_ACROSS), of_suites(run)
    placed = compiled + suites  # the compile is over when the suites begin, so they can share rows
    rows = 1 + max((bar.row + 1 for bar in placed), default=0)
    heights = [min(6.0, 0.3 + 0.28 * rows), *([1.0, 1.0] if run.samples else [])]
    picture = _Picture(name, sum(heights) + 0.8)
    all_axes = picture.figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    axes, longest = all_axes[0], max(longest, 1.0)
    unit, unit_name = _time_unit(longest)
    bars = [(0, step.start or 0, step.wall_seconds or 0, '#5c646c', step.name, step.status) for step in run.steps]
    bars += [(bar.row + 1, bar.start, bar.end - bar.start, _COLOURS.get(bar.status, GREY), bar.label,
              f'{bar.status}, {bar.details.get("precision", model.MEASURED)}') for bar in placed]
    for row, start, length, colour, label, detail in bars:
        tooltip = f'{label}: {units.duration(length)} ({detail})'
        identifier = picture.bar(axes, row, start / unit, length / unit, colour, tooltip)
        if rows <= 24 and length / longest * _CHARACTERS_ACROSS > len(label) + 1:
            axes.text((start + length / 2) / unit, row, units.printable(label), ha='center', va='center',
                      color='white', fontsize=7.5, gid=identifier.replace('-bar-', '-label-'))
    axes.set(xlim=(0, longest / unit), ylim=(rows - 0.5, -0.5))
    axes.set_yticks([0, rows / 2][:rows], ['steps', 'files, suites' if compiled else 'suites'][:rows])
    seen = {bar.status: _COLOURS.get(bar.status, GREY) for bar in placed}
    if seen:
        axes.legend(handles=[Patch(color=colour, label=status) for status, colour in seen.items()], ncols=len(seen),
                    loc='lower right', bbox_to_anchor=(1, 1), frameon=False, borderpad=0)
    if run.samples:
        _resources(run, all_axes[1], all_axes[2], unit)
    all_axes[-1].set_xlabel(f'{unit_name} since the start')
    return picture.svg()


def _resources(run: Run, cpu_axes: Any, memory_axes: Any, unit: float) -> None:
    samples = [run.samples[0], *run.samples]
    times = [(run.samples[0].time - run.samples[0].seconds) / unit, *(sample.time / unit for sample in run.samples)]
    cpu_axes.stackplot(times, [sample.cpus or 0 for sample in samples], [sample.other_cpus or 0 for sample in samples],
                       colors=[BLUE, ORANGE], labels=['this install', 'others'], step='pre', linewidth=0)
    if run.facts.usable_cpus:
        cpu_axes.axhline(run.facts.usable_cpus, color='black', linestyle=':', linewidth=0.8, label='budget')
    cpu_axes.legend(ncols=3, loc='lower right', bbox_to_anchor=(1, 1), frameon=False, borderpad=0)
    cpu_axes.set(ylabel='CPUs', ylim=(0, None))
    memory_axes.fill_between(times, [(sample.memory_bytes or 0) / units.GIB for sample in samples], color=GREEN,
                             step='pre', linewidth=0)
    memory_axes.set(ylabel='memory, GiB', ylim=(0, None))


@_style()
def waterfall(comparison: Comparison) -> str:
    """Draw the parts of the difference as SVG. Each starts where the one above ends, and they reach the total."""
    parts = list(comparison.shares.items())
    total, largest = sum(seconds for _, seconds in parts), max((abs(seconds) for _, seconds in parts), default=0)
    shown = [part for part in parts if abs(part[1]) >= largest / 100][:_MOST_WATERFALL_BARS]
    if len(shown) < len(parts):
        shown.append(('all the rest', total - sum(seconds for _, seconds in shown)))
    picture = _Picture('waterfall', 0.9 + 0.28 * len(shown))
    axes = picture.figure.subplots()
    unit, unit_name = _time_unit(largest)
    level, reached = 0.0, [0.0]
    for row, (name, seconds) in enumerate([*shown, ('total', total)]):
        start, colour = (0.0, '#5c646c') if row == len(shown) else (level, RED if seconds > 0 else GREEN)
        amount = units.duration(seconds, signed=True)
        picture.bar(axes, row, start / unit, seconds / unit, colour, f'{name}: {amount}')
        axes.text(max(start, start + seconds) / unit, row, f'\N{EN SPACE}{amount}', va='center')
        level = start + seconds
        reached.append(level / unit)
    span = max(reached) - min(reached) or 1.0
    axes.axvline(0, color='black', linewidth=0.6)
    axes.set(xlim=(min(reached) - 0.02 * span, max(reached) + 0.14 * span), ylim=(len(shown) + 0.6, -0.6),
             xlabel=f'{unit_name} more than the old run')
    axes.set_yticks(range(len(shown) + 1), [*(units.printable(name[:60]) for name, _ in shown), 'total'])
    return picture.svg()


@_style()
def speeds(result: Result) -> str:
    """Draw each workload's speed against the reference, or else its time, as SVG with a panel for each place."""
    is_compared = bool(result.speed.ratio)
    values = {one: value for one in result.timings
              if (value := one.ratio if is_compared else (one.microseconds or 0) / 1000)}
    places = list(dict.fromkeys(map(place_of, values))) or ['']
    names = list(dict.fromkeys(one.name.removeprefix(ON_THE_GPU) for one in result.timings))
    lowest, highest = min([*values.values(), 0.5]) / 1.6, max([*values.values(), 1.25]) * 1.6
    start = 1.0 if is_compared else lowest
    picture = _Picture('speeds', 1.2 + 0.26 * len(names))
    panels = dict(zip(places, picture.figure.subplots(1, len(places), sharey=True, squeeze=False)[0]))
    for one, value in values.items():
        axes, row = panels[place_of(one)], names.index(one.name.removeprefix(ON_THE_GPU))
        colour = RED if one.is_slower else GREY if is_compared else BLUE
        picture.bar(axes, row, start, value - start, colour, f'{one.name}, {place_of(one)}: {value:.2f}')
        axes.text(value, row, f'\N{EN SPACE}{value:.2f}\N{EN SPACE}', va='center',
                  ha='right' if value < start else 'left')
    for place, axes in panels.items():
        axes.set_xscale('log', base=2 if is_compared else 10)
        axes.xaxis.set_major_formatter('{x:g}')
        axes.xaxis.set_minor_formatter('')
        axes.axvline(start, color='black', linewidth=0.6)
        axes.set(title=place, xlim=(lowest, highest), ylim=(len(names) - 0.4, -0.6),
                 xlabel='speed: 1 is equal, and red is clearly slower' if is_compared else 'milliseconds for one call')
        axes.set_yticks(range(len(names)), names)
    return picture.svg()
