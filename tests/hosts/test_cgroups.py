"""Jobs in cgroups: under the shipped unit on each systemd, and under a user's own xced."""

import json

from cluster import Case, gate, head, log_out, node1, node2
from guests import until

SHEPHERDS_CGROUP = "cut -d: -f3 /proc/$PPID/cgroup"
OWN_CGROUP = "cut -d: -f3 /proc/self/cgroup"


def allocate(size):
    return f"dd if=/dev/zero of=/dev/null bs={size} count=1"


def escape(name):
    """Leaves the session, loses its parent, clears its environment, and ignores TERM."""
    return f"(env -i setsid sh -c 'trap \"\" TERM; echo $$ > {name}; exec sleep 999' &)"


class Checks:
    """What holds wherever jobs have cgroups. The jobs run on `node`."""

    def start(self, options, script):
        return self.submit(f"--require host={self.node} {options}", script)

    def host(self):
        hosts = json.loads(self.sh("xcectl --json hosts"))
        return next(row for row in hosts if row["name"] == self.node.name)

    def is_gone(self, pid):
        return not self.node.holds(f"grep -qs '^State:.[^Z]' /proc/{pid}/status")

    def is_frozen(self, cgroup):
        return self.node.holds(f"grep -q 'frozen 1' /sys/fs/cgroup{cgroup}/cgroup.events")

    def test_every_part_of_a_job_is_in_its_cgroup_and_none_is_left(self):
        self.assertEqual(self.host()["containment"], "cgroup")
        note = f"{OWN_CGROUP} >> parts"
        script = f"{note}; xcectl tasks -- sh -c '{note}'; {SHEPHERDS_CGROUP} > shepherd"
        self.done(self.start(f"--pre-exec '{note}' --post-exec '{note}'", script))
        parts = self.read("parts").split()
        self.assertRegex(parts[0], r"/xce-jobs-\w+\.scope/xce-job-\w+$")
        self.assertEqual(parts, [parts[0]] * 4)
        self.assertRegex(self.read("shepherd"), r"\.scope/xce-daemons$")
        self.done(self.start("--array 1-60 --mem 32M --stdout none", "true"))
        scope = "/sys/fs/cgroup" + parts[0].rsplit("/", 1)[0]
        until("no job's cgroup is left", lambda: "xce-job-" not in self.node.ok(f"ls {scope}"))

    def test_too_much_memory_ends_the_whole_job_and_nothing_else(self):
        after = "--post-exec 'echo ran > after'"
        job = self.start(f"--mem 32M {after}", f"{allocate('100M')}; sleep 999")
        self.ends_with(job, "out_of_memory")
        self.assertEqual(self.read("after"), "ran")
        job = self.start(f"--mem 32M --pre-exec '{allocate('100M')}'", "true")
        self.ends_with(job, "out_of_memory")
        self.ends_with(self.start("--mem 1M", allocate("10M")), "out_of_memory")
        self.assertEqual(self.host()["state"], "ok")

    def test_the_peak_is_recorded_and_memory_grows_until_the_job_fits(self):
        shown = self.done(self.start("--mem 24M --mem-growth 2", allocate("64M")))
        last = shown["attempts"][-1]
        self.assertEqual((last["attempt"], last["mem"]), (3, 96 << 20))
        self.assertIn(last["peak_mem"] >> 20, range(64, 80))

    def test_a_time_limit_ends_the_job_and_its_post_exec_still_runs(self):
        job = self.start("--time 1s --post-exec 'echo ran > after'", "trap '' TERM; sleep 999")
        self.ends_with(job, "time_limit")
        self.assertEqual(self.read("after"), "ran")

    def test_a_suspended_job_is_frozen_and_can_be_resumed_or_cancelled(self):
        job = self.start("", f"echo $$ $({OWN_CGROUP}) > begun; sleep 999")
        pid, cgroup = self.wait_for("begun").split()
        for verb, is_frozen in [("suspend", True), ("resume", False), ("suspend", True)]:
            self.sh(f"xcectl {verb} {job}")
            until(f"{verb} is felt", lambda wanted=is_frozen: self.is_frozen(cgroup) == wanted)
        self.sh(f"xcectl cancel {job}")
        self.ends_with(job, "cancelled")
        self.assertTrue(self.is_gone(pid))

    def test_no_descendant_escapes_even_if_the_shepherd_is_killed(self):
        self.done(self.start("", f"{escape('escaper')}; {gate('escaper')}"))
        self.assertTrue(self.is_gone(self.wait_for("escaper")))
        job = self.start("", f"echo $PPID > shepherd; {escape('orphan')}; sleep 999")
        orphan = self.wait_for("orphan")
        self.node.ok(f"kill -9 {self.read('shepherd')}")
        self.ends_with(job, "host_lost")
        self.assertTrue(self.is_gone(orphan))

    def test_jobs_keep_their_cgroups_while_the_worker_is_replaced(self):
        calm = self.start("--mem 32M", f"{OWN_CGROUP} > calm; {gate('go')}; exit 7")
        greedy = self.start("--mem 32M", f"echo 1 > greedy; {gate('go')}; {allocate('100M')}")
        scope = self.wait_for("calm").rsplit("/", 1)[0]
        self.wait_for("greedy")
        self.replace_the_worker()
        until("the host is back", lambda: self.host()["state"] == "ok")
        self.sh("touch go")
        self.ends_with(greedy, "out_of_memory")
        self.assertEqual(self.ends_with(calm, "exit", 7)["attempt"], 1)
        self.assertIn(
            scope + "/xce-job-", self.output_of(f"--require host={self.node}", OWN_CGROUP)
        )

    def test_the_kernel_takes_jobs_before_daemons_and_unclaimed_jobs_first(self):
        scores = "cat /proc/$PPID/oom_score_adj /proc/self/oom_score_adj"
        claimed, unclaimed = (
            [
                int(it)
                for it in self.output_of(f"--require host={self.node} {option}", scores).split()
            ]
            for option in ["--mem 32M", ""]
        )
        self.assertEqual((claimed[1], unclaimed[1]), (300, 1000))
        self.assertLessEqual(claimed[0], self.most_daemon_score)


class UnderTheUnit(Checks):
    most_daemon_score = -900

    def main_pid(self):
        return self.node.ok("systemctl show --value -p MainPID xce-worker")

    def replace_the_worker(self):
        self.node.ok("systemctl restart xce-worker")
        crashed = self.main_pid()
        self.node.ok(f"kill -9 {crashed}")
        until("systemd restarts the worker", lambda: self.main_pid() not in ("0", crashed))
        self.node.ok("dpkg -i /root/xce.deb")
        self.node.ok("systemctl restart xce-worker")

    def configure(self, settings):
        """Adds to the worker's settings for the rest of the test."""
        restart = "systemctl restart xce-worker"
        self.node.ok(f"echo '{settings}' >> /etc/xce/worker.conf; {restart}")
        self.addCleanup(self.node.ok, f"sed -i '$d' /etc/xce/worker.conf; {restart}")

    def test_a_job_cannot_leave_its_cpus(self):
        script = "taskset -cp 0-1 $$ > /dev/null; nproc"
        self.assertEqual(self.output_of(f"--require host={self.node} --cpus 1", script), "1")

    def test_a_logout_leaves_a_jobs_shared_memory(self):
        job = self.start("", f"touch /dev/shm/own; echo 1 > begun; {gate('go')}; rm /dev/shm/own")
        self.wait_for("begun")
        self.node.ok("true", "ann")
        log_out(self.node, "ann")
        self.sh("touch go")
        self.done(job)

    def test_a_job_has_a_limit_on_its_processes(self):
        self.configure("processes_per_cpu = 10")
        job = self.start("--cpus 2", "for i in $(seq 30); do sleep 999 & done")
        self.ends_with(job, "exit", 2)
        self.assertIn("reached its limit of 20 processes", self.sh(f"xcectl logs {job}"))

    def test_memory_is_kept_back_from_a_job_that_would_take_all(self):
        installed = int(self.node.ok("grep MemTotal /proc/meminfo").split()[1]) << 10
        self.assertEqual(self.host()["mem"], installed - (256 << 20))
        most = self.node.ok("cat /sys/fs/cgroup/system.slice/xce-jobs-*.scope/memory.max")
        self.assertAlmostEqual(int(most), installed - (128 << 20), delta=4096)
        worker = self.main_pid()
        modest = self.start("--mem 64M", f"echo 1 > modest; {gate('go')}")
        self.wait_for("modest")
        # With its shepherd stopped, only the kernel can end the job.
        script = f"echo $PPID > shepherd; {gate('grow')}; exec {allocate(installed - (64 << 20))}"
        hog = self.start("--no-requeue", script)
        shepherd = self.wait_for("shepherd")
        self.node.ok(f"kill -STOP {shepherd}")
        self.sh("touch grow")
        until("the kernel kills it", lambda: self.node.holds(f"pgrep -P {shepherd} -r Z"))
        self.node.ok(f"kill -CONT {shepherd}")
        self.ends_with(hog, "out_of_memory")
        self.sh("touch go")
        self.done(modest)
        self.assertEqual(self.main_pid(), worker)

    def test_stopping_the_unit_requeues_its_jobs_and_a_stopped_scope_comes_back(self):
        job = self.start("", "echo $XCE_ATTEMPT > attempt; [ $XCE_ATTEMPT != 1 ] || sleep 999")
        self.wait_for("attempt")
        self.node.ok("systemctl stop xce-worker")
        until(
            "the scope ends",
            lambda: not self.node.ok("systemctl -q list-units 'xce-jobs-*' | grep scope || true"),
        )
        self.node.ok("systemctl start xce-worker")
        self.assertEqual(self.done(job)["attempt"], 2)
        self.node.ok("systemctl stop 'xce-jobs-*'")
        self.assertIn(".scope/xce-job-", self.output_of(f"--require host={self.node}", OWN_CGROUP))


class UnitOfDebian12(UnderTheUnit, Case):
    node = node1


class UnitOfTheNewest(UnderTheUnit, Case):
    node = node2


class OwnController(Checks):
    """A user's `xced` in an ssh session, with its local worker."""

    most_daemon_score = 0
    state = "/var/tmp/own"
    exports = f"export XCE_ACCESS={state}/admin.access"

    @classmethod
    def setUpClass(cls):
        cls.guest = cls.node
        settings = f"state_dir = '{cls.state}'\nkill_grace = '3s'\nlisten = '127.0.0.1:0'\n"
        cls.node.write("/var/tmp/own.conf", settings + "heartbeat_interval = '20s'", cls.user)
        cls.node.ok("nohup xced -c /var/tmp/own.conf > /var/tmp/own.log 2>&1 &", cls.user)
        until("xced is ready", lambda: cls.node.holds("grep 'ready on' /var/tmp/own.log"))

    @classmethod
    def tearDownClass(cls):
        cls.node.ok(f"{cls.exports}; xcectl shutdown", cls.user)
        until("xced has ended", lambda: not cls.node.holds(f"pgrep -u {cls.user} '^xce'"))
        cls.node.ok("rm -r /var/tmp/own*")

    def replace_the_worker(self):
        find = f"pgrep -u {self.user} -x xce-worker || true"
        crashed = self.node.ok(find)
        self.node.ok(f"kill -9 {crashed}")
        until("xced restarts the worker", lambda: self.node.ok(find) not in ("", crashed))


class OwnOnDebian12(OwnController, Case):
    node = node1


class OwnOnTheNewest(OwnController, Case):
    node = node2


class Delegated(Case):
    def test_a_worker_in_a_delegated_cgroup_stays_there_and_offers_its_limit(self):
        own = "env -u XCE_ACCESS xced -- sh -c 'xcectl --json hosts; xcectl run -- {}'"
        scope = "systemd-run --user --scope -q --unit lent -p Delegate=yes -p MemoryMax=600M"
        said = node2.ok(f"cd /tmp; {scope} {own.format(OWN_CGROUP)}", "bob")
        hosts, cgroup = said.rsplit("\n", 1)
        self.assertEqual(json.loads(hosts)[0]["mem"], 600 << 20)
        self.assertIn("/lent.scope/xce-job-", cgroup)

    def test_a_worker_that_insists_takes_the_cgroup_that_it_was_started_in(self):
        said = head.ok(f"""
            cd $(mktemp -d); printf 'listen = "127.0.0.1:0"\\n[local_worker]\\ncgroup = true' > conf
            systemd-run --scope -q --unit outer -p Delegate=yes sh -ec '
                top=/sys/fs/cgroup/system.slice/outer.scope
                mkdir $top/mine; echo $$ > $top/mine/cgroup.procs
                echo +memory > $top/cgroup.subtree_control
                xced -c conf --state-dir state -- xcectl run -- {OWN_CGROUP}'""")
        self.assertIn("/outer.scope/mine/xce-job-", said)
