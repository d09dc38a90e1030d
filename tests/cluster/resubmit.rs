//! Submitting a new job like an ended one.

use serde_json::json;

use crate::harness::{Cluster, Ran, WITH_API, assert_has};

fn resubmit(cluster: &Cluster, arguments: &str) -> u64 {
    cluster.ok(&format!("resubmit {arguments}")).trim().parse().unwrap()
}

#[test]
fn the_copy_has_the_script_folder_and_variables_and_takes_changes() {
    let mut cluster = Cluster::with_cpus(2, WITH_API);
    std::fs::create_dir(cluster.path("work")).unwrap();
    cluster.write("job.sh", "#XCE -m 100M\necho $1 $SHELL_S $GIVEN $XCE_CPUS $(basename $PWD)");
    let mut submit =
        cluster.xcectl("submit --key once --env GIVEN=given -D work -t 1h job.sh word");
    Ran::of(submit.env("SHELL_S", "inherited")).ok();
    cluster.done(1);
    cluster.write("job.sh", "edited since");
    cluster.crash_and_restart();
    let output = |id: u64| {
        cluster.done(id);
        cluster.read(&format!("work/xce-{id}.out"))
    };

    let second = resubmit(&cluster, "1 -c 2 --without time");
    assert_eq!(output(second), "word inherited given 2 work\n");
    assert_eq!(
        (&cluster.job(second)["mem"], &cluster.job(second)["time_limit"]),
        (&json!(100 << 20), &json!(null))
    );
    assert_eq!(output(resubmit(&cluster, "1 --fresh-env --env GIVEN=new")), "word new 1 work\n");
    assert_eq!(output(resubmit(&cluster, "1 -- printenv SHELL_S")), "inherited\n");

    let (api, key) = (cluster.api(), ["-H", "Idempotency-Key: again"]);
    let post =
        || api.post("/v1/jobs/1/resubmit", json!({ "cpus": 2 }), &key).json(201)["id"].as_u64();
    assert_eq!(output(post().unwrap()), "word inherited given 2 work\n");
    assert_eq!((post(), cluster.rows("jobs --all").len()), (Some(5), 5));
    assert_has(&cluster.ok("resubmit 1 --dry-run"), "would start now");
}

#[test]
fn an_array_is_run_again_whole_or_in_part() {
    let cluster = Cluster::with_cpus(2, "");
    cluster.ended(cluster.submit("-a 1-5%2", "exit $((XCE_ARRAY_INDEX % 2))"));
    for (arguments, indexes) in
        [("1", "1-5"), ("1 -s failed", "1,3,5"), ("1_4", "4"), ("1 -a 7-8%2", "7-8")]
    {
        let copy = cluster.job(resubmit(&cluster, &format!("{arguments} --hold")));
        let same = xce_model::indexes::parse(copy["array"].as_str().unwrap());
        assert_eq!((same, &copy["throttle"]), (xce_model::indexes::parse(indexes), &json!(2)));
    }
    assert_has(&cluster.fails("resubmit 1 -s cancelled"), "nothing in that state");
}

#[test]
fn only_the_owner_gets_a_copy_and_the_hook_and_the_limits_apply() {
    let cluster = Cluster::without_workers(
        "hooks.on_submit = 'if test -e closed; then echo not today >&2; exit 1; fi'\n\
         [[queue]]\nname = 'short'\nmax_time = '1h'",
    );
    let (ann, bob) = (cluster.as_user("ann"), cluster.as_user("bob"));
    cluster.submit(&ann, "true");
    assert_has(&cluster.fails(&format!("resubmit 1 {ann}")), "has not ended");
    cluster.ok("cancel 1");
    for other in [bob.as_str(), ""] {
        assert_has(&cluster.fails(&format!("resubmit 1 {other}")), "who alone may submit it again");
    }
    assert_has(&cluster.fails(&format!("resubmit 1 {ann} -t 2h")), "more than queue short allows");
    assert_has(&cluster.fails(&format!("resubmit 1 {ann} --priority 9")), "only an administrator");
    assert_has(&cluster.fails(&format!("resubmit 1 {ann} --without tiem")), "did you mean `time`?");
    assert_eq!(cluster.job(resubmit(&cluster, &format!("1 {ann}")))["user"], "ann");
    cluster.touch("closed");
    assert_has(&cluster.fails(&format!("resubmit 1 {ann}")), "not today");
}

#[test]
fn steps_and_attached_jobs_are_sent_back_to_their_own_commands() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.ok("run -- true");
    cluster.write("flow.toml", "[[step]]\nname = 'a'\nrun = 'true'");
    cluster.ok("flow run flow.toml");
    assert_has(&cluster.fails("resubmit 1"), "was attached");
    assert_has(&cluster.fails("resubmit 2"), "xcectl flow run");
}
