import logging
from contextlib import suppress

import pytest

from eb_pytorch.install.eb import console


@pytest.mark.parametrize('write', [console.say, console.show, console.warn])
def test_with_the_log_on_a_full_disk_a_line_is_printed_once(capsys, write):
    (log := logging.Logger('eb')).addHandler(handler := logging.FileHandler('/dev/full'))
    write('the line', log)
    with suppress(OSError):
        handler.close()
    assert ''.join(capsys.readouterr()).count('the line') == 1 and logging.raiseExceptions
