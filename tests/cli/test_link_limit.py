from kvcached.endpoint import Endpoint
from kvcached.tools import link_limit

PEER = Endpoint("127.0.0.1", 1)


def test_the_limit_is_the_line_rate_of_the_interface_towards_the_peer(tmp_path, monkeypatch):
    monkeypatch.setattr(link_limit, "INTERFACES", tmp_path)
    (tmp_path / "lo").mkdir()
    (tmp_path / "lo/speed").write_text("25000\n")
    assert link_limit.link_limit(PEER, {}) == (3_125_000_000, "the line rate of lo")
    (tmp_path / "lo/speed").write_text("-1\n")
    assert link_limit.link_limit(PEER, {}) == (None, "lo reports no line rate")


def test_with_rdma_it_is_that_of_the_ports():
    assert link_limit.link_limit(PEER, {"rdma_megabits": 800_000})[0] == 100 * 10**9
