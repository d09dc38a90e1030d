"""Two users' jobs in homes on NFS with root squash, and a host that is reset under them."""

import json

from cluster import NODES, Case, admin, gate, head, host, node1, node2
from guests import REPOSITORY, until


def count_to(last):
    """Prints numbered lines in small writes, for long enough to overlap with the other hosts."""
    return (
        f"touch ready$XCE_HOST; until [ $(ls | grep -c ready) = 2 ]; do sleep 0.2; done; "
        f"for i in $(seq {last}); do printf '%s ' $XCE_HOST.$XCE_ARRAY_INDEX; echo $i; "
        "[ $((i % 20)) != 0 ] || /bin/sleep 0.05; done"
    )


class Users(Case):
    def test_root_is_squashed_and_a_job_is_its_owners(self):
        self.assertFalse(node1.holds(f"ls {self.folder}"))
        job = self.done(self.submit("--stdout new/out", "id -un; touch /home/lab/ann"))["id"]
        self.assertEqual(self.sh(f"xcectl logs {job}; stat -c %U new/out").split(), ["ann", "ann"])
        self.assertFalse(head.holds(f"xcectl logs {job}", "bob"))
        self.assertFalse(head.holds(f"xcectl run -- ls {self.folder}", "bob"))
        self.assertFalse(head.holds("xcectl run -- touch /home/lab/bob", "bob"))

    def test_a_login_works_from_another_pid_namespace(self):
        log_in = "unshare --pid --fork setpriv --reuid bob --regid bob --clear-groups xcectl login"
        head.ok(f"rm /home/bob/.config/xce/access; HOME=/home/bob {log_in}")
        self.assertEqual(head.ok("xcectl run -- id -un", "bob"), "bob")

    def test_the_doctor_finds_only_a_state_folder_on_nfs(self):
        def troubles():
            # The newest guest has its scratch space in its small memory.
            found = [it for it in admin("doctor") if it["check"] != "disk"]
            return [it["text"] for it in found if it["level"] != "ok"]

        self.assertEqual(troubles(), [])
        issue = "xcectl --access /var/lib/xce/admin.access access issue --role worker --name far"
        node1.write(f"{self.folder}/access", head.ok(f"{issue} -o -"), "ann", mode="600")
        start = "nohup xce-worker --access access --name far --state-dir state > log 2>&1 & echo $!"
        worker = node1.ok(f"cd {self.folder}; {start}", "ann")
        found = until("the doctor warns", troubles)
        node1.ok(f"kill {worker}")
        until("the worker has left", lambda: host("far")["state"] == "gone")
        head.ok("xcectl --access /var/lib/xce/admin.access host remove far")
        self.assertEqual(found, ["the state folder of xce-worker is on NFS: far"])


class Output(Case):
    def check_counts(self, name, last):
        lines = [line.split() for line in self.read(name).splitlines()]
        writers = {line[0] for line in lines}
        self.assertEqual(len({writer.split(".")[0] for writer in writers}), 2)
        for writer in writers:
            own = [line[1:] for line in lines if line[0] == writer]
            self.assertEqual(own, [[str(number)] for number in range(1, last + 1)], writer)

    def test_the_elements_of_an_array_share_a_file(self):
        self.done(self.submit("--array 1-2 --cpus 2 --stdout all", count_to(1000)))
        self.check_counts("all", 1000)

    def test_the_tasks_of_a_parallel_job_share_a_file(self):
        self.write("count", count_to(1000))
        self.done(self.submit("--nodes 2", "xcectl tasks --stdout all -- sh count"))
        self.check_counts("all", 1000)

    def test_the_members_of_an_elastic_job_share_a_file(self):
        self.done(self.submit("--nodes 2:2 --stdout all", count_to(1000)))
        self.check_counts("all", 1000)

    def test_xces_last_line_reaches_a_shared_file(self):
        job = self.submit("--array 1-2 --time 5s --stdout all", "echo begun; sleep 999")
        self.ended(job)
        text = self.read("all")
        self.assertEqual((text.count("begun\n"), text.count("reached its time limit")), (2, 2))

    def test_a_retry_on_another_host_appends_to_a_file_that_the_first_attempt_emptied(self):
        self.write("out", "old text\n")
        job = self.submit("--retries 2 --stdout out", "echo $XCE_ATTEMPT; [ $XCE_ATTEMPT = 3 ]")
        self.assertGreater(len({it["host"] for it in self.done(job)["attempts"]}), 1)
        self.assertEqual(self.sh(f"cat out; xcectl logs {job}").split(), list("123123"))


class Work(Case):
    def test_an_elastic_job_shrinks_and_grows(self):
        job = self.submit("--nodes 1:2", f"echo $XCE_HOST; {gate('go')}")
        members = f"xcectl members {job} | wc -l"
        for size in [2, 1, 2]:
            until("the job runs", lambda: self.show(job)["state"] == "running")
            self.sh(f"xcectl resize {job} {size}")
            until(f"it has {size} members", lambda size=size: self.sh(members) == str(size))
        until("the new member has started", lambda: len(self.sh("cat *.out").split("node")) >= 4)
        self.sh("touch go")
        self.done(job)
        said = self.sh(f"xcectl logs {job}").splitlines()
        self.assertEqual(len([line for line in said if line.startswith("node")]), 3)

    def test_a_workflow_sees_what_other_hosts_have_just_changed(self):
        steps = [("input", "a"), ("a", "b"), ("b", "c"), ("c", "d")]
        self.write(
            "flow.toml",
            "".join(
                f"[[step]]\nname = '{made}'\ninputs = '{read}'\noutputs = '{made}'\n"
                f"run = '(cat {read}; echo $XCE_HOST) > {made}'\nrequire = 'host={node}'\n"
                for (read, made), node in zip(steps, NODES * 2, strict=True)
            ),
        )
        for text in ["one", "two", "one"]:
            self.sh(f"echo {text} > input; xcectl flow run flow.toml")
            self.assertEqual(self.read("d").split(), [text, *["node1", "node2"] * 2])
        self.assertEqual(json.loads(self.sh("xcectl --json flow run flow.toml"))["up_to_date"], 4)

    def test_a_host_that_is_reset_loses_nothing(self):
        self.write("sum.sh", (REPOSITORY / "examples/checkpoint.sh").read_text())
        self.write("step", "[ $XCE_ATTEMPT != 1 ] || sleep 1")
        job = self.sh(f"xcectl submit --require host={node2} sum.sh 400 sh step")
        until("it runs", lambda: "starts after" in self.sh("cat *.out || true"))
        self.sh(f"xcectl checkpoint {job}")
        until("it has saved", lambda: self.show(job)["checkpoints"] == 1)
        step = self.sh("cat *.checkpoint/state").split()[0]
        script = "echo $XCE_ARRAY_INDEX > made$XCE_ARRAY_INDEX; sleep 0.3"
        array = self.submit(f"--require host={node2} --array 1-40 --stdout none", script)
        self.wait_for("made3")

        node2.reset()
        node2.wait_for_boot()
        self.assertEqual(self.done(job)["attempts"][0]["reason"]["code"], "host_lost")
        said = self.sh(f"xcectl logs {job}")
        self.assertIn(f"saved step {step}\nattempt 2 starts after step {step}\n", said)
        self.assertTrue(said.endswith("the sum is 80200"), said)
        self.done(array)
        self.assertEqual(sorted(map(int, self.sh("cat made*").split())), list(range(1, 41)))
        self.assertEqual(host("node2")["containment"], "cgroup")
