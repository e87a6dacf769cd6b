"""The watchdog across machines."""

import json

import on_hosts
from patients import ENDLESS, LOCKSTEP, PATIENT


class OnHosts(on_hosts.HostsTest):
    def status_on(self, host):
        look = self.start(host, LOCKSTEP, "status", "--json")
        look.finish()
        return json.loads(look.output())["jobs"]

    def test_names_and_bridges_mislead_nobody_and_a_cut_cable_is_found(self):
        hosts = self.network(3, names=["twin"] * 3, loopback_names=True)
        for host in hosts:
            host.add_bridge()
        mpirun = hosts.mpirun(export=["LOCKSTEP_HEARTBEAT_TIMEOUT=2"])
        job = self.start(hosts[0], *mpirun, PATIENT, f"steps={ENDLESS}", "drag=20")
        for host in hosts:
            job.wait_until(lambda host=host: self.status_on(host))
            self.assertEqual(len(self.status_on(host)[0]["ranks"]), 3)
        self.assertNotIn("lockstep:", job.output())

        hosts[2].cut_off()
        job.wait_for("lockstep: rank 2 is frozen or cut off")
        # Nobody can tell that rank, which must end by itself.
        bystander = self.start(hosts[0], "sleep", 600)
        bystander.wait_until(lambda: not any(host.pids("patient") for host in hosts))

    def test_a_frozen_relay_is_not_mistaken_for_its_machine(self):
        hosts = self.network(3)
        mpirun = hosts.mpirun(slots=3, export=["LOCKSTEP_HEARTBEAT_TIMEOUT=4"])
        job = self.start(hosts[0], *mpirun, PATIENT, "fault=freeze", "culprit=6")
        job.wait_for("lockstep: rank 6 is frozen")
        self.assertEqual(job.output().count("is frozen"), 1, job.output())

    def test_a_watchdog_that_cannot_connect_keeps_trying(self):
        hosts = self.network(2)
        for host in hosts:
            host.add_bridge("late0", f"10.88.{host.index}.1/24")
        chosen = ["LOCKSTEP_INTERFACE=late0", "LOCKSTEP_HEARTBEAT_TIMEOUT=3"]
        job = self.start(
            hosts[0], *hosts.mpirun(export=chosen), PATIENT, f"steps={ENDLESS}", "drag=20"
        )
        job.wait_for("the watchdog keeps trying to connect")
        for host, other in [(hosts[0], hosts[1]), (hosts[1], hosts[0])]:
            host.check("ip", "route", "add", f"10.88.{other.index}.0/24", "via", other.address)

        def all_are_heard():
            jobs = self.status_on(hosts[0])
            return jobs and [rank["state"] for rank in jobs[0]["ranks"]] == ["running"] * 2

        job.wait_until(all_are_heard)
        hosts[1].pause()
        job.wait_for("lockstep: rank 1 is frozen")

    def test_an_interface_can_be_chosen_and_a_bad_one_does_not_stop_the_job(self):
        hosts = self.network(2)
        for host in hosts:
            host.add_bridge()
        for interface, warning in [
            ("eth0", None),
            ("docker0", "keeps trying to connect, since rank 0 cannot reach rank 1"),
            (
                "absent",
                "without a watchdog, since rank 0 has no address on LOCKSTEP_INTERFACE 'absent'",
            ),
        ]:
            mpirun = hosts.mpirun(export=[f"LOCKSTEP_INTERFACE={interface}"])
            job = self.start(hosts[0], *mpirun, PATIENT)
            self.assertEqual(job.finish(), 0, job.output())
            self.assertEqual(job.output().count("watchdog"), bool(warning), job.output())
            self.assertIn(warning or "", job.output())


if __name__ == "__main__":
    on_hosts.main()
