//! Real MPI programs, started directly and by their own launchers. MPI looks host names up and listens on
//! every address, so each test has a network of its own.

use std::path::{Path, PathBuf};

use rustix::thread::UnshareFlags;

use crate::harness::{Cluster, Daemon, Network, Ran, assert_has, gate, is_alive, skip};
use crate::parallel::{cluster_of, sorted};
use crate::probes::wrapped_worker;
use crate::scenario::script;

/// An MPI library: the name of the program that is built with it, its compiler and its launcher.
pub struct Library {
    pub program: &'static str,
    compiler: String,
    launcher: String,
}

impl Library {
    /// Debian's MPICH and Open MPI 4, and the Open MPI 5 that `make test` installs where it can.
    pub fn all() -> Vec<Self> {
        let new = |program, compiler: &str, launcher: &str| Self {
            program,
            compiler: compiler.into(),
            launcher: launcher.into(),
        };
        let mut all = vec![
            new("mpich", "mpicc.mpich", "mpiexec.mpich"),
            new("openmpi", "mpicc.openmpi", "mpirun.openmpi"),
        ];
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/target/openmpi5/bin");
        if Path::new(folder).exists() {
            all.push(new("openmpi5", &format!("{folder}/mpicc"), &format!("{folder}/mpirun")));
        }
        all
    }

    pub fn compile(&self, cluster: &Cluster, source: &Path) {
        let mut compiler = cluster.command(&self.compiler);
        compiler.env("OMPI_CC", "cc").args(["-Wall", "-Wextra", "-Werror", "-o", self.program]);
        Ran::of(compiler.arg(source)).ok();
    }

    /// The commands that start the program directly, and through the library's own launcher.
    pub fn launches(&self) -> [String; 2] {
        ["xcectl tasks --", &self.launcher].map(|launcher| format!("{launcher} ./{}", self.program))
    }
}

/// Open MPI's own safeguard, which has nothing to do with where it runs.
const AS_ROOT: &str = "--env OMPI_ALLOW_RUN_AS_ROOT=1 --env OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1";

/// The address of the test's own namespace.
const HUB: &str = "10.9.0.254";
const MACHINES: [&str; 2] = ["one", "two"];
const ADDRESSES: [&str; 2] = ["10.9.0.1", "10.9.0.2"];

/// Each machine is named by its address, so that no name has to be looked up.
pub fn isolated(test: impl FnOnce(&Network) + Send) {
    Network::with(&MACHINES, |network| {
        let Some(network) = network else { skip("needs network namespaces") };
        // SAFETY: only `FILES` could leave this thread with descriptors that others lack.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUTS) }.unwrap();
        rustix::system::sethostname(HUB.as_bytes()).unwrap();
        test(&network);
    });
}

fn allreduce_source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/mpi/allreduce.c")
}

/// Checks that four ranks have run, two on each of the hosts.
#[track_caller]
pub fn assert_one_world(printed: &str, hosts: [&str; 2], launch: &str) {
    let is_in_order = printed.contains(&format!("rank 0 of 4 on {}:", hosts[0]));
    let order = if is_in_order { [0, 0, 1, 1] } else { [1, 1, 0, 0] };
    let line = |rank| format!("rank {rank} of 4 on {}: the ranks add up to 6", hosts[order[rank]]);
    assert_eq!(sorted(printed.lines()), Vec::from_iter((0..4).map(line)), "{launch}");
}

fn allreduce_in_every_way(cluster: &Cluster, hosts: [&str; 2], libraries: &[Library]) {
    for library in libraries {
        library.compile(cluster, &allreduce_source());
        for launch in library.launches() {
            let run = format!("run --nodes 2 --tasks-per-node 2 {AS_ROOT} -- {launch}");
            assert_one_world(&cluster.ok(&run), hosts, &launch);
        }
    }
}

/// A cluster with a worker on each machine, which has the name of [`ADDRESSES`] and a scratch
/// folder that the other cannot see.
fn cluster_on(network: &Network, settings: &str) -> (Cluster, [Daemon; 2]) {
    let mut cluster = Cluster::unstarted("");
    let own = format!("state_dir = 'state'\nlisten = '{HUB}:0'");
    cluster.write("controller.conf", format!("{own}\n{settings}\n[local_worker]\nenabled = false"));
    cluster.start_controller();
    let workers = MACHINES.map(|machine| {
        let (entrance, address) = (network.entrance(machine), network.address(machine));
        let own = format!("hostname {address}; mount -t tmpfs none $TMPDIR");
        let named = format!(r#"unshare --uts --mount sh -ec '{own}; exec "$@"' -"#);
        wrapped_worker(&cluster, &format!("nsenter {entrance} {named}"), &address, "--cpus 2")
    });
    (cluster, workers)
}

#[test]
fn an_allreduce_spans_two_workers_of_one_machine() {
    isolated(|_| {
        let (cluster, _workers) = cluster_of("ab", "");
        // The launcher of Open MPI 5 needs a host name for each worker.
        allreduce_in_every_way(&cluster, ["a", "b"], &Library::all()[..2]);

        // A job that one of these submits must not be sent to files that will have gone.
        let inner = "xcectl submit --stdout inner -- sh -c 'env | grep -v _binding_ | grep -c -e HYDRA -e _MCA_ -e ^PMI'";
        cluster.ended(
            cluster.ok(&format!("run --nodes 2 -- xcectl tasks --tasks 1 -- {inner}")).trim(),
        );
        assert_eq!(cluster.read("inner"), "0\n");
    });
}

#[test]
fn an_allreduce_spans_hosts_with_their_own_addresses_and_a_cut_ends_the_job() {
    isolated(|network| {
        let (cluster, _workers) =
            cluster_on(network, "heartbeat_interval = '1s'\nhost_lost_after = '1s'");
        let addresses =
            cluster.ok("run --nodes 2 -- xcectl tasks -- sh -c 'hostname -I | cut -d\" \" -f1'");
        assert_eq!(sorted(addresses.lines()), ADDRESSES);
        allreduce_in_every_way(&cluster, ADDRESSES, &Library::all());

        let id = script(
            &cluster,
            "--nodes 2 --no-requeue",
            "xcectl tasks -- sh -c 'echo >> began; sleep 1000'",
        );
        cluster.wait_for_lines("began", 2);
        network.deafen("two", &[]);
        assert_has(&cluster.ended(id)["reason"]["text"].to_string(), "its host 10.9.0.2 was lost");
    });
}

#[test]
fn an_abort_ends_every_rank_with_its_code_and_a_cancel_ends_what_a_launcher_started() {
    const PROGRAM: &str = r#"
        #include <mpi.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(int argc, char **argv) {
            int rank;
            MPI_Init(&argc, &argv);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            if (rank == 1 && argc > 1) MPI_Abort(MPI_COMM_WORLD, 42);
            printf("%d\n", (int)getpid());
            fflush(stdout);
            return pause();
        }
    "#;
    isolated(|_| {
        let (cluster, _workers) = cluster_of("ab", "");
        cluster.write("waits.c", PROGRAM);
        for library in Library::all() {
            library.compile(&cluster, Path::new("waits.c"));
            let [direct, launched] = library.launches();
            assert_eq!(cluster.run(&format!("run --nodes 2 -- {direct} abort")).code, Some(42));
            for launch in [direct, launched] {
                let options = format!("--nodes 2 --stdout %j --stderr none {AS_ROOT}");
                let id = script(&cluster, &options, &launch);
                let pids = cluster.wait_for_lines(&id.to_string(), 2);
                cluster.ok(&format!("cancel {id}"));
                cluster.ended(id);
                assert!(!pids.iter().any(|pid| is_alive(pid.parse().unwrap())), "{launch}");
            }
        }
    });
}

#[test]
fn slurm_scripts_get_one_world_from_srun_and_from_mpirun_also_inside_a_task() {
    isolated(|network| {
        let (cluster, _workers) = cluster_on(network, "");
        cluster.ok("compat slurm");
        for library in Library::all() {
            library.compile(&cluster, &allreduce_source());
            let (program, [_, launched]) = (library.program, library.launches());
            let direct = format!("slurm/srun --mpi=pmix ./{program}");
            for launch in
                [direct, format!("xcectl tasks --tasks 1 --overlap -- {launched}"), launched]
            {
                let mut sbatch = cluster.command(cluster.path("slurm/sbatch"));
                sbatch
                    .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
                    .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
                sbatch.args([
                    "-W",
                    "-N2",
                    "--ntasks-per-node=2",
                    "-o",
                    "out",
                    "-e",
                    "errors",
                    "--wrap",
                    &launch,
                ]);
                let ran = Ran::of(&mut sbatch);
                assert_one_world(&cluster.read("out"), ADDRESSES, &launch);
                ran.ok();
            }
        }
    });
}

#[test]
fn ranks_keep_to_their_cpus_share_hosts_and_run_programs_in_turn() {
    isolated(|_| {
        let (cluster, _workers) = cluster_of("ab", "");
        let show = "grep Cpus_allowed_list /proc/self/status";
        for library in Library::all() {
            let launch = format!("{show}; {} -n 1 {show}", library.launcher);
            let printed = cluster.ok(&format!("run --cpus 2 {AS_ROOT} -- sh -c '{launch}'"));
            let lines = Vec::from_iter(printed.lines());
            assert!(lines.len() == 2 && lines[0] == lines[1], "{printed}");
        }
        for library in &Library::all()[1..] {
            library.compile(&cluster, &allreduce_source());
            // Members of an elastic job may share a host.
            let first_only =
                format!("[ $XCE_RANK = 0 ] && xcectl tasks --tasks 4 -- ./{}", library.program);
            let id = script(
                &cluster,
                "--tasks 4:4 --stdout elastic.%j.%t",
                &format!("{first_only} && touch over.$XCE_JOB_ID; {}", gate("over.$XCE_JOB_ID")),
            );
            cluster.done(id);
            assert_one_world(&cluster.read(&format!("elastic.{id}.0")), ["a", "b"], "elastic");
            let twice = format!("sh -c './{0} > /dev/null && ./{0}'", library.program);
            let run = format!("run --nodes 2 --tasks-per-node 2 -- xcectl tasks -- {twice}");
            assert_one_world(&cluster.ok(&run), ["a", "b"], &twice);
        }
    });
}

#[test]
fn open_mpi_fails_with_the_cause_where_pmix_cannot_be_served_and_strangers_are_ignored() {
    isolated(|_| {
        let (cluster, _workers) = cluster_of("ab", "");
        // Only the server looks in this folder, as the tasks drop the variable.
        std::fs::create_dir(cluster.path("lib")).unwrap();
        cluster.write("lib/libpmix.so.2", "damaged");
        let tasks = format!(
            "run --nodes 2 --env LD_LIBRARY_PATH={} -- xcectl tasks -- env -u LD_LIBRARY_PATH",
            cluster.path("lib").display()
        );
        for library in &Library::all()[1..] {
            library.compile(&cluster, &allreduce_source());
            let ran = cluster.run(&format!("{tasks} ./{}", library.program));
            assert_eq!((ran.code, ran.stdout.as_str()), (Some(1), ""), "{ran:#?}");
            assert_has(
                &ran.stderr,
                "need PMIx, which has failed: install the system's PMIx library",
            );
        }
        let knock =
            "exec 3<> /dev/tcp/127.0.0.1/${PMIX_SERVER_URI4##*:}; printf %2000s >&3; cat <&3; true";
        cluster.ok(&format!("{tasks} bash -c '{knock}'"));
    });
}

#[test]
fn hosts_whose_pmix_releases_differ_give_one_world() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/target/pmix6/lib");
    if !Path::new(folder).exists() {
        skip("needs PMIx 6");
    }
    isolated(|_| {
        let cluster = Cluster::without_workers("");
        std::fs::create_dir(cluster.path("lib")).unwrap();
        let wrapper = format!(r#"unshare --mount sh -ec 'mount --bind {folder} lib; exec "$@"' -"#);
        let _workers =
            [cluster.worker("a", "--cpus 2"), wrapped_worker(&cluster, &wrapper, "b", "--cpus 2")];
        // Only the servers look in this folder, which is empty on the host `a`.
        let tasks = format!(
            "run --nodes 2 --tasks-per-node 2 --env LD_LIBRARY_PATH={} -- \
             xcectl tasks -- env -u LD_LIBRARY_PATH",
            cluster.path("lib").display()
        );
        for library in &Library::all()[1..] {
            library.compile(&cluster, &allreduce_source());
            let program = library.program;
            assert_one_world(&cluster.ok(&format!("{tasks} ./{program}")), ["a", "b"], program);
            let twice = cluster.run(&format!("{tasks} sh -c './{program} && ./{program}'"));
            assert_has(&twice.failed(), "each MPI program needs a task set of its own");
        }
    });
}

#[test]
fn a_launcher_of_another_library_fails_with_the_cause() {
    const PROGRAM: &str = r#"
        #include <mpi.h>
        #include <unistd.h>
        int main(int argc, char **argv) {
            MPI_Init(&argc, &argv);
            if (argc > 1) sleep(1);
            else pause();
            return MPI_Finalize();
        }
    "#;
    isolated(|_| {
        let cluster = Cluster::with_cpus(2, "");
        cluster.write("waits.c", PROGRAM);
        let libraries = Library::all();
        libraries.iter().for_each(|library| library.compile(&cluster, Path::new("waits.c")));
        let run = |launcher: &Library, arguments: &str| {
            let launcher = &launcher.launcher;
            cluster.run(&format!(
                "run --time 1m --nodes 1 --tasks-per-node 2 {AS_ROOT} -- {launcher} {arguments}"
            ))
        };
        let mpich = &libraries[0];
        for open_mpi in &libraries[1..] {
            let ran = run(mpich, &format!("./{}", open_mpi.program));
            assert_has(&ran.failed(), "is built with Open MPI, so the launcher of MPICH");
            let ran = run(open_mpi, "sh -c './mpich; exit $?'");
            assert_has(&ran.failed(), "mpich is built with MPICH or Intel MPI, so the launcher");
        }
        // A world of one is right if only one rank was asked for.
        run(mpich, "-n 1 ./openmpi briefly").ok();
        for library in &libraries {
            run(library, &format!("./{} briefly", library.program)).ok();
        }
    });
}

#[test]
fn intel_mpi_gives_one_world_whose_ranks_have_their_own_hosts_variables() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/target/intel-mpi");
    if !Path::new(folder).exists() {
        skip("needs Intel MPI");
    }
    isolated(|network| {
        let (cluster, _workers) = cluster_on(network, "");
        // Intel MPI has the binary interface of MPICH, and its runtime has no headers.
        Ran::of(cluster.command("mpicc.mpich").arg("-c").arg(allreduce_source())).ok();
        let link = [format!("{folder}/lib/libmpi.so.12"), format!("-Wl,-rpath,{folder}/lib")];
        Ran::of(cluster.command("cc").args(["-o", "intel", "allreduce.o"]).args(link)).ok();
        cluster.ok("compat slurm");
        for launcher in [&format!("{folder}/bin/mpiexec.hydra"), "slurm/srun"] {
            let mut sbatch = cluster.command(cluster.path("slurm/sbatch"));
            sbatch.env("FI_PROVIDER", "tcp").env("I_MPI_ROOT", folder);
            sbatch.args(["-W", "-N2", "--ntasks-per-node=2", "-o", "out", "--wrap"]);
            let ran = Ran::of(sbatch.arg(format!("{launcher} ./intel")));
            assert_one_world(&cluster.read("out"), ADDRESSES, launcher);
            ran.ok();
        }
    });
}
