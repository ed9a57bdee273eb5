from tests.server.soak import soak


def test_no_job_is_lost_or_repeated_and_no_gpu_shared_through_crashes_and_failed_commits():
    faults, acts = soak(1, 60)
    assert faults.total() == 60 and acts["runs"]
