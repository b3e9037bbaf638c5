"""The variables are those that each launcher's manual lists."""

import pytest

from svface.launcher.distributed.rank_environment import first_node, read_rank_environment
from svface.launcher.distributed.topology import RankInfo, check_devices, named, thread_share
from svface.pipelines.runtime.errors import InputError

SRUN = {
    "SLURM_JOB_ID": "41", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2",
    "SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_STEP_NODELIST": "gpu[03-04]",
}  # fmt: skip
BY_HAND = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "gpu03", "MASTER_PORT": "29500"}
TORCHRUN = BY_HAND | {"TORCHELASTIC_RUN_ID": "none", "GROUP_WORLD_SIZE": "2"}
TWO_TASKS = SRUN | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("none", 0, 1, 0)),
        ({"SLURM_NTASKS": "16", "SLURM_PROCID": "0"}, ("none", 0, 1, 0)),  # the batch script itself
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, ("none", 0, 1, 0)),  # salloc's shell
        (SRUN, ("srun", 9, 16, 1)),
        (SRUN | {"PMI_RANK": "9", "PMI_SIZE": "16"}, ("srun", 9, 16, 1)),
        (TWO_TASKS | {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}, ("mpirun", 5, 8, 0)),
        (TWO_TASKS | TORCHRUN, ("torchrun", 3, 4, 1)),
        (BY_HAND | {"CROSS_SIZE": "2"}, ("deepspeed", 3, 4, 1)),
        (BY_HAND, ("variables", 3, 4, 1)),
    ],
)
@pytest.mark.quick
def test_the_innermost_launcher_gives_the_place(variables, expected):
    place = read_rank_environment(variables)
    assert (place.launcher, place.rank, place.world_size, place.local_rank) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, "16 tasks, but WORLD_SIZE joins only 1"),
        (SRUN | TORCHRUN, "16 tasks, but torchrun joins only 2"),
        ({"WORLD_SIZE": "2"}, "RANK: is not set"),
        (BY_HAND | {"RANK": "4"}, "RANK: is 4, but WORLD_SIZE is 4"),
        (BY_HAND | {"RANK": "one"}, "RANK: 'one' is not a whole number"),
        (BY_HAND | {"MASTER_ADDR": ""}, "MASTER_ADDR and MASTER_PORT: are not both set"),
        (BY_HAND | {"MASTER_PORT": "70000"}, "MASTER_PORT: 70000 is not a valid port"),
    ],
)
def test_variables_that_make_no_one_job_are_refused(variables, message):
    with pytest.raises(InputError, match=message):
        read_rank_environment(variables)


def test_the_tasks_of_a_step_agree_on_an_address_that_other_jobs_do_not_use():
    own, sibling, stranger = (
        read_rank_environment(SRUN | change) for change in ({}, {"SLURM_PROCID": "0"}, {"SLURM_JOB_ID": "42"})
    )
    assert own.host == "gpu03" and own.ports == sibling.ports != stranger.ports


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("gpu[03-05,09],cpu1", "gpu03"), ("cpu1,gpu[3,4]", "cpu1"), ("r[1-2]n[07,09]", "r1n07")],
)
def test_first_node(nodes, first):
    assert first_node(nodes) == first


def test_ranks_split_the_cores_that_they_share():
    topology = [
        RankInfo("a", 0xFF),
        RankInfo("a", 0xFF),
        RankInfo("b", 0x0F),
        RankInfo("b", 0xF0),
        RankInfo("c", 1),
        RankInfo("c", 1),
    ]
    assert [thread_share(topology, rank) for rank in range(6)] == [4, 4, 4, 4, 1, 1]


def test_each_rank_needs_a_gpu_of_its_own_or_none_has_one():
    check_devices([RankInfo("a", 1, "x"), RankInfo("a", 1, "y")])
    with pytest.raises(InputError, match="Ranks 0 and 2 would share a GPU on a"):
        check_devices([RankInfo("a", 1, "x"), RankInfo("a", 1, "y"), RankInfo("a", 1, "x")])
    with pytest.raises(InputError, match="No GPU is visible to rank 1 on b"):
        check_devices([RankInfo("a", 1, "x"), RankInfo("b", 1)])


def test_many_ranks_are_named_briefly():
    assert named([2, *range(8, 16)]) == "ranks 2, 8-15"
    assert named(range(0, 1024, 2)) == "ranks 0, 2, 4, 6, 8, 10, 12, 14 and more"
