"""Jobs under rootless Podman, and under Apptainer with a SIF."""

import images
from cluster import Case, end_session, gate, head, is_logged_in, log_out, node1, node2, on_each
from guests import until

# Counts each signal. On TERM it reads the image once more, and lingers to see a second TERM.
COUNTER = """
trap 'echo USR1 >> got$XCE_RANK' USR1
trap 'echo TERM >> got$XCE_RANK; sleep 1 & wait; cat /version >> got$XCE_RANK; exit' TERM
mkfifo $TMPDIR/never$XCE_RANK; exec 8<> $TMPDIR/never$XCE_RANK
echo 1 > begun$XCE_RANK
while true; do read line <&8; done
"""
RUNTIME_PROCESSES = "pgrep -u ann 'podman|conmon|starter|squashfuse|fuse-overlay|sleep'"


def prepare():
    images.install_runtimes()
    head.ok("xcectl ssh-config --install", "ann")
    on_each([node1, node2], lambda node: images.import_into_podman(node, "ann", "tools"))
    on_each([node1, node2], lambda node: log_out(node, "ann"))


class OnOneHost:
    """What holds under each runtime. The jobs run `image` on `node`."""

    def options(self, more=""):
        return f"--require host={self.node} --image {self.image} {more}"

    def test_the_job_gets_its_user_its_folders_its_variables_and_its_cgroup(self):
        self.exports = "export OMP_NUM_THREADS=7 FROM_THE_SUBMITTER='$(id) x'"
        script = """cat /version; id -u; echo "$OMP_NUM_THREADS [$CUDA_VISIBLE_DEVICES]"
            echo "$FROM_THE_SUBMITTER"; echo made > $TMPDIR/t; cat $TMPDIR/t > made"""
        options = self.options("--env OMP_NUM_THREADS=2 --checkpoint-dir .")
        said = self.output_of(options, script)
        self.assertEqual(said.splitlines(), ["image", "1001", "2 []", "$(id) x"])
        self.assertEqual(self.sh("cat made; stat -c %U made").split(), ["made", "ann"])
        hog = self.submit(
            self.options("--mem 200M"), "dd if=/dev/zero of=/dev/null bs=400M count=1"
        )
        self.ends_with(hog, "out_of_memory")
        self.check_that_the_runtime_has_recovered()

    def check_that_the_runtime_has_recovered(self):
        self.assertFalse(self.node.holds(RUNTIME_PROCESSES))

    def test_each_signal_arrives_once_and_the_image_outlasts_it(self):
        self.write("counter", COUNTER)
        job = self.submit(self.options(), "exec sh counter")
        self.wait_for("begun0")
        for count, option in enumerate(["", "--main"], 1):
            self.sh(f"xcectl signal {option} USR1 {job}")
            until("it arrives", lambda count=count: self.read("got0").count("USR1") >= count)
        self.sh(f"xcectl cancel {job}")
        self.ends_with(job, "cancelled")
        self.assertEqual(self.read("got0").split(), ["USR1", "USR1", "TERM", "image"])
        self.assertFalse(self.node.holds(RUNTIME_PROCESSES))

    def test_a_job_works_in_a_folder_of_its_group(self):
        self.assertEqual(
            self.output_of(self.options("--cwd /home/lab"), "touch mine; pwd"), "/home/lab"
        )

    def test_ssh_enters_the_image(self):
        job = self.submit(self.options(), "echo 1 > begun; exec sleep 999")
        self.wait_for("begun")
        self.assertEqual(self.sh(f"ssh -tt {job}.xce 'cat /version'"), "image")

    def test_elements_run_side_by_side(self):
        self.done(self.submit(self.options("--array 1-6 --stdout out%a"), "cat /version"))
        self.assertEqual(self.sh("cat out?").splitlines(), ["image"] * 6)


class UnderPodman(OnOneHost):
    image = "localhost/tools"

    def check_that_the_runtime_has_recovered(self):
        """A job that was killed whole has left no container on record."""
        super().check_that_the_runtime_has_recovered()
        self.addCleanup(log_out, self.node, "ann")
        self.assertEqual(self.node.ok("podman ps --all --quiet 2>&1", "ann"), "")

    def cgroups_in(self, options):
        """Runs a job, and returns its pre-exec's cgroup and that of the container's process."""
        before = "--pre-exec 'cut -d: -f3 /proc/self/cgroup > outer'"
        job = self.submit(f"{options} {before}", "echo $$ > pid; exec sleep 999")
        inner = self.node.ok(f"cut -d: -f3 /proc/{self.wait_for('pid')}/cgroup")
        self.sh(f"xcectl cancel {job}")
        self.ends_with(job, "cancelled")
        outer = self.sh("cat outer; rm pid")
        return outer, inner

    def test_a_first_job_leaves_the_users_own_podman_working(self):
        log_out(self.node, "bob")
        root = "/var/tmp/tools"
        job = f"xcectl run --require host={self.node} --require container=podman --image {root}"
        self.node.ok(f"rm -rf {root}; cp -a {images.FOLDER}/tools {root}; chown -hR bob: {root}")
        for _ in range(2):
            self.assertEqual(head.ok(f"{job} -- cat /version 2>&1", "bob"), "image")
        self.assertEqual(self.node.ok("podman ps --all --quiet", "bob"), "")
        self.assertEqual(head.ok(f"{job} -- cat /version 2>&1", "bob"), "image")

    def test_a_job_outlasts_its_users_login_and_logout(self):
        """Ann has first run Podman in a login session, so its state is in that session's folder."""
        again = "xcectl tasks -- cat /version"
        job = self.submit(self.options(), f"echo 1 > begun; {gate('go')}; {again}; exit 7")
        self.wait_for("begun")
        self.assertIn("xce-", self.node.ok("podman ps --format '{{.Names}}'", "ann"))
        end_session(self.node, "ann")
        self.sh("touch go")
        self.ends_with(job, "exit", 7)
        self.assertEqual(self.sh(f"xcectl logs {job}"), "image")
        until("Ann is logged out", lambda: not is_logged_in(self.node, "ann"))

    def test_the_container_stays_in_the_cgroup_under_each_runtime_while_its_user_is_logged_in(self):
        self.addCleanup(log_out, self.node, "ann")
        self.node.ok("systemctl --user start dbus", "ann")
        for runtime in ["crun", "runc"]:
            self.write("containers.conf", f'[engine]\nruntime = "{runtime}"')
            choice = f"--env CONTAINERS_CONF={self.folder}/containers.conf"
            outer, inner = self.cgroups_in(self.options(choice))
            self.assertIn("/xce-job-", outer)
            self.assertEqual(inner, outer)
        self.assertEqual(self.node.ok("podman ps --all --quiet", "ann"), "")

    def test_the_container_stays_in_the_cgroup_of_a_users_own_controller(self):
        self.addCleanup(log_out, self.node, "ann")
        for runtime in ["crun", "runc"]:
            self.write("containers.conf", f'[engine]\nruntime = "{runtime}"')
            self.exports = f"export CONTAINERS_CONF={self.folder}/containers.conf"
            # The container has a cgroup namespace, so its cgroup is read from outside.
            self.write(
                "session",
                f"""xcectl submit --image {self.image} --post-exec 'echo ran > after' \\
                    -- sh -c 'echo $$ > pid; exec sleep 999'
                until [ -s pid ] || xcectl jobs | grep -q failed; do sleep 0.5; done
                cat /proc/$(cat pid)/cgroup; rm pid; xcectl cancel --all; xcectl wait 1 || true""",
            )
            said = self.node.ok(f"cd {self.folder}; {self.exports}; xced -- sh session", "ann")
            self.assertIn("/xce-job-", said, self.read("xce-1.out"))
            self.assertEqual(self.sh("cat after; rm after"), "ran")


class PodmanOfDebian12(UnderPodman, Case):
    node = node1


class PodmanOfTheNewest(UnderPodman, Case):
    node = node2


class ApptainerOnDebian12(OnOneHost, Case):
    node, image = node1, f"{images.FOLDER}/tools.sif"


class ApptainerOnTheNewest(OnOneHost, Case):
    node, image = node2, f"{images.FOLDER}/tools.sif"


class Tasks:
    def options(self):
        return f"--nodes 2 --require host=node1,node2 --image {self.image}"

    def test_tasks_run_in_the_image_on_every_host(self):
        self.write(
            "task",
            """echo $XCE_HOST $(cat /version) $OMP_NUM_THREADS $PWD
            echo cmd=init pmi_version=1 pmi_subversion=1 >&$PMI_FD; head -n1 <&$PMI_FD""",
        )
        for start in ["xcectl tasks --", "srun"]:
            script = f"export OMP_NUM_THREADS=3; cd /etc; {start} sh {self.folder}/task | sort"
            said = self.output_of(self.options(), script)
            *replies, one, two = said.splitlines()
            self.assertEqual([one, two], ["node1 image 3 /etc", "node2 image 3 /etc"], said)
            self.assertEqual([it.split()[0] for it in replies], ["cmd=response_to_init"] * 2)

    def test_each_task_gets_each_signal_once(self):
        self.write("counter", COUNTER)
        job = self.submit(self.options(), "exec xcectl tasks -- sh counter")
        for name in ["begun0", "begun1"]:
            self.wait_for(name)
        self.sh(f"xcectl signal --tasks USR1 {job}")
        for name in ["got0", "got1"]:
            self.wait_for(name)
        self.sh(f"xcectl cancel {job}")
        self.ends_with(job, "cancelled")
        self.assertEqual(self.sh("cat got0 got1").split(), ["USR1", "TERM", "image"] * 2)
        self.assertFalse(node1.holds(RUNTIME_PROCESSES) or node2.holds(RUNTIME_PROCESSES))


class TasksUnderPodman(Tasks, Case):
    image = "localhost/tools"


class TasksUnderApptainer(Tasks, Case):
    image = f"{images.FOLDER}/tools.sif"
