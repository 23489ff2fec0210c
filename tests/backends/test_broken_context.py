"""From a CUDA context that breaks, through a real worker, to the jobs that were in the model. It needs no GPU."""


def test_the_models_process_restarts_and_no_job_is_lost(site, tmp_path):
    site.values["catalog"] = tmp_path / "catalog.toml"
    site.values["catalog"].write_text('[models.fragile]\nclass = "broken_gpu:BreaksItsContext"\n')
    site.values["lease_seconds"] = 10
    api = site.start_valkey().listen("api")
    waiting = [api.submit(f"text {number}", model="fragile") for number in range(6)]
    site.worker(api, "fragile", seconds=120)
    jobs = [api.finished(job, wait=120) for job in waiting]
    assert [job["result"] and job["result"]["seen"] for job in jobs] == [[f"text {number}"] for number in range(6)]
    broken = int((tmp_path / "broke").read_text())
    repeated = [job["result"]["pid"] for job in jobs if job["attempts"] > 1]
    assert repeated and broken not in repeated
