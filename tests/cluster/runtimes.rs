//! Jobs of an ordinary user on two workers, under the real Apptainer with a SIF and under a real
//! rootless Podman. What needs systemd, cgroups or crun is in `tests/hosts`.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::thread::UnshareFlags;

use crate::containers::{build_image, runtime_folder, worker};
use crate::harness::{Cluster, Person, Ran, assert_has, needs_root, programs, skip};
use crate::mpi::{Library, assert_one_world, isolated};
use crate::parallel::sorted;

/// Gives the test what a site's host has for the user `nobody`, and hides the folders in which
/// Podman keeps that user's state.
const PREPARE_HOST: &str = "
    mount --make-rprivate /
    mkdir -p /tmp/podman-run-65534 /dev/mqueue
    mount -t mqueue none /dev/mqueue
    mount -t tmpfs none /dev/shm
    mount -t tmpfs -o uid=65534,mode=700 none /tmp/podman-run-65534
    mount -t tmpfs none /run
    mkdir /run/user
    echo nobody:200000:65536 > /run/ids
    for file in /etc/subuid /etc/subgid; do mount --bind /run/ids $file; done
    mknod -m 666 /run/fuse c 10 229
    mount --bind /run/fuse /dev/fuse
    mount --make-rshared /";

/// Counts each signal. On TERM it lingers to see a second one, and then reads the image once more.
const COUNTER: &str = r#"
    trap 'echo USR1 >> got$XCE_RANK' USR1
    trap 'echo TERM >> got$XCE_RANK; sleep 0.3; cat /late >> got$XCE_RANK; exit' TERM
    mkfifo $TMPDIR/never$XCE_RANK; exec 8<> $TMPDIR/never$XCE_RANK
    echo >> begun
    while true; do read line <&8; done"#;

struct Site<'a> {
    cluster: &'a Cluster,
    user: Person<'a>,
    /// The shell commands with which the user sets the runtime up, and shows it the host's `/usr`.
    exports: String,
    image: &'static str,
}

impl Site<'_> {
    /// Runs the user's shell commands, which must succeed.
    #[track_caller]
    fn ok(&self, script: &str) -> String {
        self.user.ok(&format!("set -e\n{}\n{script}", self.exports))
    }

    /// Runs `xcectl run` or `xcectl submit` for a job in the image.
    #[track_caller]
    fn start(&self, verb: &str, arguments: &str) -> String {
        self.ok(&format!("xcectl {verb} --time 20s --image {} {arguments}", self.image))
    }

    fn check_everything(&self) {
        self.the_jobs_variables_beat_the_images();
        assert_has(&self.start("run", "-- missing-program 2>&1 || true"), "missing-program");
        self.tasks_run_in_the_image();
        self.each_signal_arrives_once();
        self.mpi_gives_one_world();
    }

    fn the_jobs_variables_beat_the_images(&self) {
        let probe = "cat /version; id -u; echo $OMP_NUM_THREADS [$CUDA_VISIBLE_DEVICES] $OWN";
        let options = "--env OMP_NUM_THREADS=2 --checkpoint-dir .";
        assert_eq!(
            self.start("run", &format!("{options} -- sh -c '{probe}' 2>&1")),
            "one\n65534\n2 [] of-the-image\n"
        );
    }

    fn tasks_run_in_the_image(&self) {
        let task = "echo $XCE_HOST $(cat /version) $OMP_NUM_THREADS $PWD $(ls -d /usr/lib)";
        self.cluster.write("nobody/task", task);
        // The host's `/usr` may have Slurm's own `srun`, and XCE's comes last on `PATH`.
        for start in ["xcectl tasks --", "${PATH##*:}/srun"] {
            let job =
                format!("home=$PWD; export OMP_NUM_THREADS=3; cd /etc; {start} sh $home/task");
            let printed = self.start("run", &format!("--nodes 2 -- sh -c '{job}'"));
            assert_eq!(sorted(printed.lines()), ["a one 3 /etc /usr/lib", "b one 3 /etc /usr/lib"]);
        }
    }

    fn each_signal_arrives_once(&self) {
        self.cluster.write("nobody/counter", COUNTER);
        let ways = [
            ("-- sh counter", &["", "--main"][..], &["got0"][..]),
            ("--nodes 2 -- xcectl tasks -- sh counter", &["--tasks"], &["got0", "got1"]),
        ];
        for (arguments, signals, files) in ways {
            let files = Vec::from_iter(files.iter().map(|name| format!("nobody/{name}")));
            self.ok("rm -f begun got?");
            let id = self.start("submit", arguments);
            self.cluster.wait_for_lines("nobody/begun", files.len());
            for (count, option) in (1..).zip(signals) {
                self.cluster.ok(&format!("signal {option} USR1 {id}"));
                for file in &files {
                    self.cluster.wait_for_lines(file, count);
                }
            }
            self.cluster.ok(&format!("cancel {id}"));
            self.cluster.ended(id.trim());
            for file in &files {
                let expected = "USR1\n".repeat(signals.len()) + "TERM\nstill there\n";
                assert_eq!(self.cluster.read(file), expected, "{arguments}");
            }
        }
    }

    fn mpi_gives_one_world(&self) {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/c/large_allreduce.c");
        for library in &Library::all()[..2] {
            library.compile(self.cluster, Path::new(source));
            self.ok(&format!("cp ../{} .", library.program));
            for launch in library.launches() {
                let printed =
                    self.start("run", &format!("--nodes 2 --tasks-per-node 2 -- {launch}"));
                assert_one_world(&printed, ["a", "b"], &launch);
            }
        }
    }
}

/// Runs `test` in namespaces of its own, with the workers `a` and `b` and the folder `root`. The
/// test gets the runtime's folder.
fn with_runtime(runtime: &str, test: impl FnOnce(&Cluster, &Path) + Send) {
    needs_root();
    let Some(folder) = runtime_folder(runtime) else { skip(&format!("needs {runtime}")) };
    let mut reach = Command::new(programs().join("xcectl"));
    if reach.arg("--version").uid(65534).gid(65534).output().is_err() {
        skip("needs a build folder that other users can read");
    }
    isolated(|_| {
        // SAFETY: only `FILES` could leave this thread with descriptors that others lack.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }.unwrap();
        Ran::of(Command::new("sh").args(["-ec", PREPARE_HOST])).ok();
        let cluster = Cluster::without_workers("");
        let _workers = ["a", "b"].map(|name| worker(&cluster, name, &folder, "--cpus 2"));
        build_image(&cluster);
        let more = "echo still there > root/late; mkdir root/usr; ln -s usr/lib usr/lib64 root";
        Ran::of(cluster.command("sh").args(["-ec", more])).ok();
        test(&cluster, &folder);
    });
}

/// What the images set for themselves.
const VARIABLES: [&str; 3] = ["OMP_NUM_THREADS=99", "CUDA_VISIBLE_DEVICES=9", "OWN=of-the-image"];

#[test]
fn a_sif_holds_a_jobs_tasks_and_outlasts_its_signals() {
    with_runtime("apptainer", |cluster, folder| {
        let exports = VARIABLES.join(" ");
        cluster.write(
            "tools.def",
            format!("Bootstrap: localimage\nFrom: root\n%environment\nexport {exports}\n"),
        );
        let mut build = cluster.command(folder.join("apptainer"));
        build.env("PATH", format!("{}:/usr/bin:/bin", folder.display()));
        Ran::of(build.args(["--silent", "build", "tools.sif", "tools.def"])).ok();
        let (user, exports) =
            (cluster.enrol("nobody"), "export APPTAINER_BIND=/usr:/usr:ro".into());
        // Without the host's `/usr`, the image has no library for `xcectl`.
        assert_has(&user.ok("xcectl run --image ../tools.sif -- xcectl --version"), "xcectl");
        Site { cluster, user, exports, image: "../tools.sif" }.check_everything();
    });
}

#[test]
fn rootless_podman_holds_a_jobs_tasks_and_goes_on_working_for_its_user() {
    with_runtime("podman", |cluster, folder| {
        let folder = folder.display();
        cluster.write(
            "containers.conf",
            format!(
                "[containers]\nvolumes = ['/usr:/usr:ro']\n[network]\nnetwork_backend = 'netavark'\n\
                 [engine]\nruntime = 'runc'\nevents_logger = 'none'\n\
                 helper_binaries_dir = ['{folder}/../lib/podman', '/usr/lib/podman']\n"
            ),
        );
        let exports = format!(
            "export PATH=$PATH:{folder} CONTAINERS_CONF={} PODMAN_IGNORE_CGROUPSV1_WARNING=1",
            cluster.path("containers.conf").display()
        );
        let site =
            Site { cluster, user: cluster.enrol("nobody"), exports, image: "localhost/tools" };

        // The user's first Podman is a job's, which inherits the folder of a session on another host.
        site.ok("cp -a ../root own");
        let first = "XDG_RUNTIME_DIR=/run/user/none xcectl run --image ./own -- cat /version";
        assert_eq!(site.ok(&format!("{first}; {first}")), "one\none\n");
        site.ok("mkdir -p .config/containers");
        let policy = r#"{"default": [{"type": "insecureAcceptAnything"}]}"#;
        cluster.write("nobody/.config/containers/policy.json", policy);
        let changes = VARIABLES.map(|variable| format!("--change 'ENV {variable}'")).join(" ");
        site.ok(&format!(
            "tar -cf tools.tar -C own .; podman import {changes} tools.tar localhost/tools"
        ));
        site.check_everything();
        assert_eq!(site.ok("podman ps --all --quiet; podman system migrate"), "");
    });
}
