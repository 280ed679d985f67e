from gemmtune.tuner.nightly.summary import Summary


def test_no_error_brings_a_password_into_the_file(tmp_path):
    Summary(errors=["cannot write /srv/postgresql:/ann:secret@db/runs"]).write(path := tmp_path / "summary.json")
    assert Summary.read(path).errors == ["cannot write /srv/postgresql:/ann:***@db/runs"]
