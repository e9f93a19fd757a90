"""How the CPU's threads share launches, and how launches are recorded."""

import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.kernels.cpu.compiler.target import host_target
from engine.kernels.cpu.compiler.values import Variable, loop, repeat_while, when
from engine.kernels.cpu.launcher import Grid, Kernel, Launcher


def _add_up_columns(task, source, output, width):
    """Each cell needs its whole row of the launch before, and shows if it is written twice."""
    for row in loop(task.first_row, task.end_row):
        total = Variable(task.column)
        for column in loop(0, width):
            total += source[row * width + column]
        output[row * width + task.column] += total % 1009


@settings(max_examples=30)
@given(
    threads=st.integers(1, 6),
    rows=st.integers(1, 40),
    rows_per_task=st.integers(1, 7),
    width=st.integers(1, 9),
)
def test_every_task_runs_once_and_after_the_launch_before(threads, rows, rows_per_task, width):
    launcher, stages = Launcher(host_target(), threads), torch.zeros(200, 40, width, dtype=int)
    stages[0] = torch.arange(40)[:, None]
    expected = stages.clone()
    with launcher.recording() as program:
        for index in range(1, len(stages)):
            grid = Grid(40, rows_per_task, width)
            launcher.launch(Kernel(_add_up_columns), grid, *stages[index - 1 : index + 1], width)
            earlier = expected[index - 1, :rows].sum(1, keepdim=True)
            expected[index, :rows] = (earlier + torch.arange(width)) % 1009
    assert not stages[1:].any()
    launcher.run(program, rows)
    assert torch.equal(stages, expected)


def _stall_the_first_thread(task, arrived, released, writes):
    with when(arrived.compare_and_swap(0, 1)), repeat_while(lambda: released.atomic_load() == 0):
        pass
    task.begin_writing()
    (writes + task.first_row).atomic_increment()


@pytest.mark.timeout(120)
def test_a_stalled_thread_holds_up_no_task_and_later_writes_nothing():
    others = set(threading.enumerate())
    launcher, kernel = Launcher(host_target(), 2), Kernel(_stall_the_first_thread, restartable=True)
    helpers = set(threading.enumerate()) - others
    (arrived, released), writes = torch.zeros(2, 1, dtype=int), torch.zeros(3, 8, dtype=int)
    with launcher.recording() as program:
        for counts in writes:
            launcher.launch(kernel, Grid(8), arrived, released, counts)
    caller = threading.Thread(target=launcher.run, args=(program, 8), daemon=True)
    caller.start()
    while not writes.all():
        time.sleep(0.01)
    released += 1
    caller.join()
    del launcher
    for helper in helpers:
        helper.join()
    assert arrived == 1
    assert (writes == 1).all()


def test_a_recording_reuses_memory_only_once_no_view_of_it_is_left():
    launcher = Launcher(host_target(), 1)
    with launcher.recording():
        view = launcher.empty(4, 8, torch.float32).view(2, 16)[0]
        address = view.data_ptr()
        other = launcher.empty(4, 8, torch.float32)
        assert other.data_ptr() != address
        del view
        assert launcher.empty(8, 4, torch.float32).data_ptr() == address
