//! What Slurm's listings say of jobs, steps and accounts.

use crate::harness::{assert_has, gate, until};
use crate::slurm::Site;

#[test]
fn steps_have_rows_can_be_measured_and_can_be_cancelled() {
    let site = Site::new();
    let script = "srun sh -c \"exit 3\"; srun -N1 -n1 --exact -J long sleep 1000; echo $? > status";
    let id = site.submit("-N2 -n4 --mem=1G --gres=gpu:1", script);
    until("the second step runs", || {
        site.run("squeue -s -h -o %i/%j").ok().contains(&format!("{id}.1/long"))
    });
    until("the step is measured", || {
        let row = site.run(&format!("sstat -nP -j {id}.1 -o jobid,ntasks,maxrss")).ok();
        row.starts_with(&format!("{id}.1|1|")) && row.ends_with("K\n")
    });
    assert_has(
        &site.run(&format!("scontrol show step {id}.1")).ok(),
        "Nodes=1 CPUs=1 Tasks=1 Name=long",
    );
    site.run(&format!("scancel {id}.1")).ok();
    site.cluster.done(id);
    assert_eq!(site.cluster.read("status"), "137\n");

    let rows =
        site.run(&format!("sacct -nPj {id} -o jobid,state,exit,ntasks,alloctres,derived")).ok();
    let expected = [
        format!("{id}|COMPLETED|0:0||billing=4,cpu=4,gres/gpu=2,mem=2G,node=2|3:0"),
        format!("{id}.batch|COMPLETED|0:0|1|cpu=2,gres/gpu=1,mem=1G,node=1|"),
        format!("{id}.0|FAILED|3:0|4|cpu=4,gres/gpu=2,mem=2G,node=2|"),
        format!("{id}.1|CANCELLED|0:9|1|cpu=1,gres/gpu=1,mem=1G,node=1|"),
    ];
    assert_eq!(Vec::from_iter(rows.lines()), expected);
    let json: serde_json::Value =
        serde_json::from_str(&site.run(&format!("sacct --json -j {id}")).ok()).unwrap();
    assert_eq!(json["jobs"][0]["steps"][1]["exit_code"]["return_code"], 3);
    assert_has(&site.run(&format!("seff {id}")).ok(), "Nodes: 2\nCores per node: 2\nCPU Utilized");
}

#[test]
fn sacct_counts_whole_nodes_and_lists_each_attempt() {
    let site = Site::new();
    let id = site.submit("--exclusive -J twice", &format!("echo >> starts; {}", gate("go")));
    site.cluster.wait_for_lines("starts", 1);
    site.run(&format!("scontrol requeuehold {id}")).ok();
    site.cluster.wait_for_state(id, "held");
    site.cluster.touch("go");
    site.run(&format!("scontrol release {id}")).ok();
    site.cluster.done(id);
    let rows = |options| site.run(&format!("sacct -nPX {options} -o state,alloccpus,reqcpus")).ok();
    assert_eq!([rows(""), rows("-D")], ["COMPLETED|4|1\n", "REQUEUED|4|1\nCOMPLETED|4|1\n"]);
}

#[test]
fn each_element_has_an_id_by_which_it_can_be_named() {
    let site = Site::new();
    let script = format!("echo $SLURM_JOB_ID >> ids; {}", gate("go"));
    let arrays = [0, 1].map(|_| site.submit("-a 0,7 -o %j.%N.log", &script));
    let mut ids = Vec::from_iter(
        site.cluster.wait_for_lines("ids", 4).iter().map(|id| id.parse::<u64>().unwrap()),
    );
    ids.sort();
    assert_eq!(ids, [arrays[0] + 1, arrays[0] + 2, arrays[1] + 1, arrays[1] + 2]);
    let shown =
        site.run(&format!("squeue -h -j {} -O jobarrayid:/,batchhost:/,stdout:", ids[3])).ok();
    let [name, host, path] = shown.trim().splitn(3, '/').collect::<Vec<_>>()[..] else {
        panic!("{shown}")
    };
    assert_eq!(name, format!("{}_7", arrays[1]));
    assert!(
        path.ends_with(&format!("/{}.{host}.log", ids[3])) && std::path::Path::new(path).exists(),
        "{path}"
    );
    site.run(&format!("scancel {}", ids[1])).ok();
    site.cluster.wait_for_state(format!("{}_7", arrays[0]), "cancelled");
    assert_eq!(site.run("squeue -h -t R,S,CG,RS,SI,SO,ST -o %A").ok().lines().count(), 3);
    assert_has(&site.run("squeue -j 999").failed(), "Invalid job id specified");
    assert!(site.run("squeue -o %all").ok().starts_with("ACCOUNT|TRES_PER_NODE|MIN_CPUS|"));
}

#[test]
fn accounts_and_qualities_of_service_are_those_of_the_settings() {
    let site = Site::new();
    site.cluster.configure(
        "local_worker.enabled = false
         queue = [{ name = 'cpu' }, { name = 'cpu-short', priority = 5, max_time = '1h' }]
         account = [{ name = 'lab', share = 3, members = ['ann', '*'], max = { cpus = 6 } }, { name = 'guests', members = ['bob'] }]",
    );
    site.cluster.ok("reload");
    let listed = |command| site.run(command).ok();
    assert_eq!(
        listed("sacctmgr -nP show users withassoc format=account,cluster,qos where user=bob"),
        "lab|xce|normal,short\nguests|xce|normal,short\n"
    );
    assert_eq!(listed("sacctmgr -nP list user bob format=user,defaultaccount"), "bob|guests\n");
    assert_eq!(listed("sacctmgr -nP list account lab format=account,grptres"), "lab|cpu=6\n");
    assert_eq!(
        listed("sacctmgr -nP list qos short format=name,priority,maxwall"),
        "short|5|01:00:00\n"
    );
    assert_has(&site.run("sacctmgr add user eve").failed(), "is not supported");
    assert_has(&listed("sshare -nP -A lab -o account,rawshares,normshares"), "lab|3|0.750000\n");
    let id = site.submit("-H --qos=short --nice=2", "true");
    assert_eq!(listed("sprio -h -o %i/%r/%P/%Y/%o"), format!("{id}/cpu-short/5/-2/lab\n"));
    assert_eq!(listed("sinfo -h -o %P/%p"), "cpu*/0\ncpu-short/5\n");
}

#[test]
fn scontrol_changes_throttles_limits_and_nodes() {
    let site = Site::new();
    let array = site.submit("-H -a 1-9%2 -t 10", "true");
    site.run(&format!("scontrol update JobId={array} ArrayTaskThrottle=5 TimeLimit+=5")).ok();
    assert_eq!(site.run("squeue -h -o %i/%l").ok(), format!("{array}_[1-9%5]/15:00\n"));

    let id = site
        .submit("-L tool --gres=gpu:1", &format!("echo $SLURMD_NODENAME >> hosts; {}", gate("go")));
    let first = site.cluster.wait_for_lines("hosts", 1).remove(0);
    assert_has(&site.run("scontrol show lic").ok(), "Total=2 Used=1 Free=1");
    assert_eq!(site.run(&format!("sinfo -hn {first} -O gresused:")).ok(), "gpu:1\n");
    site.run(&format!("scontrol update NodeName={first} State=DOWN Reason=smoke")).ok();
    assert_ne!(site.cluster.wait_for_lines("hosts", 2)[1], first);
    site.cluster.touch("go");
    site.cluster.done(id);
    assert_has(&site.run("scontrol show part").ok(), "TotalCPUs=8 TotalNodes=2");
}
