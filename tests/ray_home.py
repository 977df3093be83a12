"""Keeps a Ray that a test starts from asking the clouds' metadata addresses where it runs."""


def quiet_home(home):
    """Ray asks even with usage statistics off, unless the home folder has a cluster's config."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return str(home)


def use_own_home(monkeypatch, home):
    monkeypatch.setenv("HOME", quiet_home(home))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
