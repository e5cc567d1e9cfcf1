"""Add a section to the test reports that eb writes and uploads. EasyBuild has no hook for that."""
from __future__ import annotations

import sys
from functools import cache
from typing import Any

from easybuild.tools import testing

_sections: dict[str, str] = {}


def add(module_name: str, markdown: str) -> None:
    """Have this section added to each report on the module."""
    _wrap_the_writer()
    _sections[module_name] = f'\n\n{markdown}'


@cache
def _wrap_the_writer() -> None:
    stock = testing.create_test_report

    def create_test_report(msg: str, ecs_with_res: Any, *args: Any, **kwargs: Any) -> Any:
        ours = ''.join(_sections.get(ec.get('full_mod_name'), '') for ec, _ in ecs_with_res)
        report = stock(msg + ours, ecs_with_res, *args, **kwargs)
        return {**report, 'overview': report['overview'] + ours}  # which goes into the comment on a pull request

    for name in (testing.__name__, 'easybuild.main', '__main__'):
        if getattr(sys.modules.get(name), 'create_test_report', None) is stock:
            vars(sys.modules[name])['create_test_report'] = create_test_report
