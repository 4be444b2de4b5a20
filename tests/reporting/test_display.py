"""The progress display."""

import pytest

from tests.helpers import TOY, trainer


@pytest.mark.once
def test_output_to_a_pipe_is_plain_lines(capsys):
    trainer(verbose="auto").fit([TOY] * 200, TOY, epochs=2)
    output = capsys.readouterr().out
    assert [line[:9] for line in output.splitlines()] == ["Epoch 1/2", "Epoch 2/2"]
    assert "\r" not in output
    trainer().fit(TOY, epochs=1)
    assert capsys.readouterr().out == ""
