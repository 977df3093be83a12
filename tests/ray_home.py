"""Keeps a Ray that a test starts from asking the clouds' metadata addresses where it runs."""


def use_own_home(monkeypatch, home):
    """Ray asks even with usage statistics off, unless the home folder has a cluster's config."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
