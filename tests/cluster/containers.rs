//! `--image`: the choice of a host, workflows, and a folder as the image. A stand-in for Podman
//! shows its command lines. [`crate::runtimes`] has the real one, and a SIF.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::flows::{flow, ran, step};
use crate::harness::{Cluster, Daemon, Ran, assert_has, programs, skip, until};

/// A worker that finds its runtimes in `folder`, and nowhere else.
pub fn worker(cluster: &Cluster, name: &str, folder: &Path, options: &str) -> Daemon {
    cluster.ok(&format!("access issue --role worker -o {name}.access"));
    let mut command = cluster.command(programs().join("xce-worker"));
    let arguments =
        format!("--access {name}.access --name {name} --state-dir {name}.state {options}");
    let mut daemon = Daemon::spawn(
        command.args(arguments.split_whitespace()).env("PATH", folder),
        &cluster.path(""),
    );
    daemon.wait_for_log("joined");
    daemon
}

/// The folder of a runtime: where `make test` installs it, or else on `PATH`.
pub fn runtime_folder(runtime: &str) -> Option<PathBuf> {
    let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("target/{runtime}/bin"));
    let path = std::env::var_os("PATH")?;
    [installed]
        .into_iter()
        .chain(std::env::split_paths(&path))
        .find(|it| it.join(runtime).is_file())
}

/// Makes the folder `root`, with busybox and the file `/version`.
pub fn build_image(cluster: &Cluster) {
    let script = r#"
        mkdir -p root/bin root/dev root/etc root/proc root/sys root/tmp
        busybox=$(command -v busybox) && cp "$busybox" root/bin
        ldd "$busybox" | grep -o '/[^ ]*' | xargs -r cp --parents -t root
        echo one > root/version"#;
    Ran::of(cluster.command("sh").args(["-ec", script])).ok();
    for applet in ["sh", "cat", "id", "sleep", "grep", "setsid", "tail", "ls", "mkfifo"] {
        symlink("busybox", cluster.path("root/bin").join(applet)).unwrap();
    }
}

#[test]
fn apptainer_carries_a_job_in_and_leaves_nothing_behind() {
    let Some(folder) = runtime_folder("apptainer") else { skip("needs Apptainer") };
    let cluster = Cluster::without_workers("");
    let _worker = worker(&cluster, "w", &folder, "--cpus 1 --gpus 3,5");
    build_image(&cluster);
    // Containers are for ordinary users, and root's would need every capability.
    let (user, uid) = match rustix::process::geteuid().as_raw() {
        0 => (cluster.as_user("nobody"), 65534),
        own => (String::new(), own),
    };
    let work = cluster.path("a \"folder\", odd: yes");
    std::fs::create_dir(&work).unwrap();
    std::fs::set_permissions(&work, PermissionsExt::from_mode(0o777)).unwrap();
    let options =
        format!("{user} --image {} --cwd '{}'", cluster.path("root").display(), work.display());

    let probe = r#"cat /version; id -u; echo $CUDA_VISIBLE_DEVICES "$A"
        grep -c 'Cpus_allowed_list:.[0-9]*$' /proc/self/status
        echo made > $TMPDIR/t; cat $TMPDIR/t > made; exit 7"#;
    let ran = Ran::of(
        cluster.xcectl(&format!("run {options} --gpus 1 --env 'A=$(id) b' -- sh -c")).arg(probe),
    );
    assert_eq!(
        (ran.code, &*ran.stdout),
        (Some(7), &*format!("one\n{uid}\n3 $(id) b\n1\n")),
        "{ran:?}"
    );
    assert_eq!(std::fs::read(work.join("made")).unwrap(), b"made\n");

    cluster.write("job.sh", "#!/bin/sh\ncat /version\n");
    let script = cluster.ok(&format!("submit --wait {options} job.sh"));
    assert_eq!(cluster.ok(&format!("logs {script}")), "one\n");
    let hog = cluster.submit(&format!("{options} --mem 100M"), "tail /dev/zero");
    assert_eq!(cluster.ended(hog)["reason"]["code"], "out_of_memory");

    let before = cluster.processes();
    let id = cluster.submit(&options, "setsid sleep 1000 & echo > started; sleep 1000");
    until("it has started", || work.join("started").exists());
    let is_shepherd = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it == "xce-shepherd\n")
    };
    let new = || {
        cluster
            .processes()
            .into_iter()
            .filter(|pid| !before.contains(pid) && !is_shepherd(pid))
            .count()
    };
    assert!(new() >= 2);
    cluster.ok(&format!("cancel {id}"));
    cluster.ended(id);
    assert_eq!(new(), 0);
}

/// Makes `mock/podman`, which notes its arguments in `calls`, and runs the words after the image.
pub fn mock_podman(cluster: &Cluster) -> PathBuf {
    std::fs::create_dir(cluster.path("mock")).unwrap();
    cluster.write(
        "podman.txt",
        "#!/bin/sh\necho \"$@\" >> calls\n[ $4 = run ] || exit 0\nshift 4\n\
         while [ \"${1#--}\" != \"$1\" ]; do shift; done\nshift\nexec \"$@\"\n",
    );
    // Not written from here, where another test's child could hold it open for writing.
    Ran::of(cluster.command("install").args(["podman.txt", "mock/podman"])).ok();
    cluster.path("mock")
}

#[test]
fn only_a_host_with_an_allowed_runtime_is_chosen() {
    let cluster = Cluster::without_workers("");
    let _bare = worker(&cluster, "bare", &cluster.path("tmp"), "");
    let (id, sif) =
        (cluster.submit("--image tools", "true"), cluster.submit("--image a.sif", "true"));
    assert_has(&cluster.ok(&format!("why {id}")), "container=podman");

    let _able = worker(&cluster, "able", &mock_podman(&cluster), "");
    assert_eq!(cluster.host("able")["labels"]["container"], "podman");
    assert_eq!(cluster.done(id)["hosts"][0], "able");
    assert_eq!(cluster.job(sif)["state"], "pending");

    cluster.configure("containers = ['apptainer']\n[local_worker]\nenabled = false");
    cluster.ok("reload");
    let update = format!("update {sif} --require container=podman");
    assert_has(&cluster.fails(&update), "its container runtime is settled");
    assert_has(
        &cluster.fails("submit --image tools -- true"),
        "needs podman, which this cluster does not allow",
    );
}

#[test]
fn podman_is_told_to_remove_a_container_that_was_cancelled() {
    let cluster = Cluster::without_workers("");
    let _worker = worker(&cluster, "w", &mock_podman(&cluster), "");
    let id = cluster.submit("--image tools --env SECRET=hush", "sleep 1000");
    let run = cluster.wait_for_lines("calls", 1).remove(0);
    assert!(run.contains(" --env=SECRET ") && !run.contains("hush"), "{run}");
    cluster.ok(&format!("cancel {id}"));
    cluster.ended(id);
    let label = run.split(' ').find_map(|word| word.strip_prefix("--label=")).unwrap();
    let removal = format!("--cgroup-manager=cgroupfs rm --force --time=0 --filter=label={label}");
    assert_eq!(cluster.lines("calls")[1..], [removal]);
}

#[test]
fn a_step_runs_again_when_its_image_changes() {
    let cluster = Cluster::without_workers("");
    let _worker = worker(&cluster, "w", &mock_podman(&cluster), "");
    let with = |image: &str| {
        flow(&cluster, [step("boxed", "touch a", "", "a") + &format!("image = '{image}'")]);
        ran(&cluster, "").len()
    };
    cluster.write("tools.tar", "one");
    assert_eq!(["tools:1", "tools:1", "tools:2", "oci-archive:tools.tar"].map(with), [1, 0, 1, 1]);
    cluster.write("tools.tar", "two");
    assert_eq!(with("oci-archive:tools.tar"), 1);
}

#[test]
fn a_step_s_files_outside_its_folder_are_mounted() {
    let cluster = Cluster::without_workers("");
    let _worker = worker(&cluster, "w", &mock_podman(&cluster), "");
    std::fs::create_dir(cluster.path("work")).unwrap();
    ["up", "linked", "work/own"].into_iter().for_each(|name| cluster.touch(name));
    symlink("../linked", cluster.path("work/link")).unwrap();
    let boxed = step("boxed", "cp ../up ../out/a", "../up link own", "../out/a");
    cluster.write("work/f.toml", boxed + "image = 'tools'");
    cluster.ok("flow run work/f.toml");
    let (call, top) = (cluster.read("work/calls"), cluster.path("").canonicalize().unwrap());
    let is_mounted = |name| call.contains(&format!("\"dst={}\"", top.join(name).display()));
    assert_eq!(["up", "linked", "out", "work/own"].map(is_mounted), [true, true, true, false]);
}
