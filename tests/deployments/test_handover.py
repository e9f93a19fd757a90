"""The order of a redeploy, as the ledger decides it."""

import pytest

from deployments.metrics.handover import Handover, IngressState, OldReplica, Progress, replaced_for

PATIENCE_S = 30
REPLACING = Progress(starting=1, stopping=1, is_updating=True)
FAILED = Progress(stopping=1, has_failed=True)


def ingress(code_version, serving_since, needs=((("Engine",),),), **actors):
    return IngressState(code_version, serving_since, PATIENCE_S, actors, needs)


class Redeploy:
    """It begins just after Serve has told the first old engine to stop."""

    def __init__(self, *engines):
        self.handover, self.now = Handover(0), 100
        self.ingresses = {
            "old": ingress("a", 1, Engine=engines),
            "new": ingress("b", 0, Engine=()),
        }
        self.progress = {"Ingress": Progress(1, 1, is_updating=True), "Engine": REPLACING}
        self.placed = {"Ingress", "Engine"}

    def after(self, seconds, *stopping):
        """The new ingress's verdict, and those of these engines that may drain."""
        leaving = set()
        for _ in range(seconds):
            self.now += 1
            known = self.progress, self.ingresses
            for deployment in self.placed:
                self.handover.note_starting(self.now, deployment, "replica")
            for address in set(stopping) - leaving:
                if self.handover.may_drain(self.now, OldReplica("Engine", "a", address), *known):
                    leaving.add(address)
            new = self.ingresses.get("new")
            verdict = new and self.handover.may_take_over(self.now, new, *known)
        return verdict, leaving

    def uses(self, name, *engines):
        self.ingresses[name] = self.ingresses[name]._replace(actors={"Engine": engines})

    def switch(self):
        self.ingresses["new"] = self.ingresses["new"]._replace(serving_since=2)
        self.progress["Ingress"] = Progress(running=1, stopping=1, is_updating=True)

    def end_old_ingress(self):
        del self.ingresses["old"]
        self.progress["Ingress"] = Progress(running=1)


def test_with_room_no_old_engine_goes_before_all_new_ones_are_ready():
    redeploy = Redeploy(1, 2)
    assert redeploy.after(10 * PATIENCE_S, 1) == ("wait", set())
    redeploy.handover.note_started("Engine", "b")
    redeploy.uses("new", 3)
    assert redeploy.after(10 * PATIENCE_S, 1, 2) == ("wait", set())
    redeploy.progress["Engine"] = Progress(running=2, stopping=2)
    assert redeploy.after(1, 1, 2) == ("take over", set())
    redeploy.switch()
    assert redeploy.after(5, 1, 2)[1] == {1}, "the old ingress still has requests for the last"
    redeploy.end_old_ingress()
    assert redeploy.after(1, 2)[1] == {2}


def test_with_the_same_weights_one_old_engine_goes_for_each_new_one():
    redeploy = Redeploy(1, 2, 3)
    redeploy.handover.note_started("Engine", "a")
    redeploy.uses("new", 1, 2, 3)
    assert redeploy.after(5, 1) == ("wait", set())
    redeploy.handover.note_started("Engine", "b")
    assert redeploy.after(5, 1, 2) == ("wait", {1})


def test_after_a_failure_the_old_engines_stay():
    redeploy = Redeploy(1, 2)
    redeploy.progress["Engine"] = FAILED
    assert redeploy.after(1, 1) == ("give up", set())
    redeploy.progress["Ingress"], redeploy.placed = Progress(running=1, has_failed=True), set()
    del redeploy.ingresses["new"]
    assert redeploy.after(10 * PATIENCE_S, 1)[1] == set()
    redeploy.progress = {}
    assert redeploy.after(30, 1)[1] == set(), "nor do they go while the next app is being built"
    updating = Progress(running=1, is_updating=True)
    redeploy.progress = {"Ingress": updating, "Engine": updating._replace(stopping=1)}
    assert redeploy.after(1, 1)[1] == set(), "nor before Serve has started any of it"


def test_a_failed_version_holds_nothing_up_while_another_has_started():
    redeploy = Redeploy(1)
    redeploy.ingresses["new"] = ingress("b", 0, [[["v1"], ["v2"]]], v1=[2])
    redeploy.progress = {"Ingress": Progress(1, 1), "v1": Progress(running=1), "v2": FAILED}
    assert redeploy.after(1, 1) == ("take over", set())


def test_without_room_the_only_engine_goes_after_its_ingress():
    redeploy = Redeploy(1)
    redeploy.placed = {"Ingress"}
    assert redeploy.after(PATIENCE_S, 1) == ("wait", set())
    assert redeploy.after(2, 1) == ("take over", set())
    redeploy.switch()
    assert redeploy.after(60, 1)[1] == set()
    redeploy.end_old_ingress()
    assert redeploy.after(1, 1)[1] == {1}
    assert redeploy.handover.ingress_to_end is None


def test_without_room_for_many_engines_the_traffic_moves_at_half_way():
    redeploy = Redeploy(1, 2, 3, 4)
    redeploy.placed = {"Ingress"}
    assert redeploy.after(PATIENCE_S + 2, 1) == ("wait", {1})
    redeploy.uses("old", 3, 4)
    redeploy.uses("new", 5)
    assert redeploy.after(1)[0] == "take over"


def test_the_traffic_stays_if_serve_will_make_no_room():
    redeploy = Redeploy(1)
    redeploy.placed, redeploy.progress["Engine"] = {"Ingress"}, Progress(starting=1, running=1)
    assert redeploy.after(10 * PATIENCE_S)[0] == "wait"


@pytest.mark.parametrize("is_updating", [True, False], ids=["redeployed", "autoscaled"])
def test_an_old_ingress_ends_only_to_make_room_for_its_successor(is_updating):
    redeploy = Redeploy(1)
    redeploy.placed = {"Engine"}
    redeploy.progress["Ingress"] = Progress(1, 1, is_updating=is_updating)
    del redeploy.ingresses["new"]
    redeploy.after(60, 1)
    assert redeploy.handover.ingress_to_end is None, "its successor may only be slow to start"
    redeploy.after(2, 1)
    assert redeploy.handover.ingress_to_end == ("old" if is_updating else None)


def test_an_old_ingress_hears_which_engines_will_not_come_back():
    old = ingress("a", 1, lost=(), removed=(), starting=(), kept=[1])
    new = ingress("b", 2, lost=[2], starting=(), kept=[3], added=())
    assert replaced_for(old, [old, new]) == {"lost", "removed"}
    assert replaced_for(new, [old, new]) == set()
    assert replaced_for(old, [old, new._replace(serving_since=0)]) == set()


def test_a_new_ledger_decides_nothing_before_it_has_heard_from_the_ingress():
    redeploy = Redeploy(1)
    redeploy.handover, redeploy.progress["Engine"] = Handover(redeploy.now), FAILED
    del redeploy.ingresses["old"]
    assert redeploy.after(3, 1) == ("wait", set())
