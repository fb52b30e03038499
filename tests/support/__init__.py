import pytest

pytest.register_assert_rewrite(
    "tests.support.checkpoints",
    "tests.support.kernel_contract",
    "tests.support.processes",
    "tests.support.rig",
)
