//! The REST API: its JSON, its rights and its refusals.

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Ran, WITH_API, assert_has, gate, until};

#[test]
fn it_gives_the_json_of_xcectl() {
    let cluster =
        Cluster::with_cpus(2, &format!("{WITH_API}[[resource]]\nname = 'licence'\ncount = 2"));
    let api = cluster.api();
    let job = json!({
        "script": "#XCE --name \"héllo\" --mem-per-node 1G\necho $1 $A $USER; pwd", "command": ["greet", "hi"],
        "env": { "A": 1 }, "mem": 100_000_000, "time": "1h", "cwd": cluster.path(""), "hold": false,
    });
    let created = api.post("/v1/jobs", job, &[]);
    assert_eq!(
        (&created.json(201)["id"], created.header("location")),
        (&json!(1), Some("/v1/jobs/1"))
    );
    let job = cluster.done(1);
    assert_eq!(
        (&job["name"], &job["mem"], &job["time_limit"]),
        (&json!("héllo"), &json!(100_000_000), &json!(3600))
    );
    let (user, folder) = (job["user"].as_str().unwrap(), job["cwd"].as_str().unwrap());
    assert_eq!(api.request("/v1/jobs/1/logs", &[]).body, format!("hi 1 {user}\n{folder}\n"));

    cluster.submit("--hold --array 1-3", "true");
    for (path, command) in [
        ("jobs?all=true", "jobs --all"),
        ("jobs?id=2&elements=true&state=held,done", "jobs 2 --elements --state held,done"),
        ("jobs/1", "show 1"),
        ("jobs/2_3/why", "why 2_3"),
        ("hosts", "hosts"),
        ("queues", "queues"),
        ("resources", "resources"),
        ("cluster", "cluster"),
        ("usage?by=user,queue", "usage --by user,queue"),
    ] {
        assert_eq!(api.get(&format!("/v1/{path}")), cluster.json(command), "{path}");
    }
    assert_eq!(api.request("/v1/usage/csv?by=job", &[]).body, cluster.ok("usage --by job --csv"));
}

/// Each page's values of one field.
fn pages(api: &Api, path: &str, field: &str) -> Vec<Value> {
    let (mut next, mut pages) = (Some(path.to_owned()), Vec::new());
    while let Some(path) = next {
        let page = api.request(&path, &[]);
        pages.push(
            page.json(200).as_array().unwrap().iter().map(|row| row[field].clone()).collect(),
        );
        next = page.header("link").map(|link| link[1..link.find('>').unwrap()].into());
    }
    pages
}

#[test]
fn links_lead_through_a_listing_and_a_search_finds_parts_of_names() {
    let cluster = Cluster::with_cpus(1, WITH_API);
    let (api, _worker) = (cluster.api(), cluster.worker("n1", ""));
    for name in ["'a&b é1'", "other", "'A&B é2'", "'xa&b é'"] {
        cluster.done(cluster.submit(&format!("--name {name}"), "true"));
    }
    let search = "/v1/jobs?all=true&newest_first=true&limit=2&search=a%26B+%C3%A9";
    assert_eq!(pages(&api, search, "id"), [json!([4, 3]), json!([1])]);
    assert_eq!(pages(&api, "/v1/hosts?limit=1", "name"), [json!(["local"]), json!(["n1"])]);
}

#[test]
fn the_verbs_act_with_the_rights_of_the_token() {
    let cluster = Cluster::with_cpus(1, WITH_API);
    let admin = cluster.api();
    let (ann, bob) = (admin.with_token("--name ann"), admin.with_token("--name bob"));
    let job = json!({ "command": ["echo", "private"], "hold": true, "cwd": "/" });
    assert_eq!(ann.post("/v1/jobs", job, &[]).json(201)["id"], 1);
    assert_eq!(cluster.job(1)["user"], "ann");
    assert_eq!(bob.get("/v1/jobs/1")["command"], Value::Null);
    assert_eq!(bob.request("/v1/jobs/1/logs", &[]).status, 403);
    for path in ["jobs/1/cancel", "hosts/local/close", "queues/normal/close"] {
        assert_eq!(bob.post(&format!("/v1/{path}"), json!({}), &[]).status, 403, "{path}");
    }
    ann.post("/v1/jobs/1", json!({ "priority": -5 }), &["-XPATCH"]).json(200);
    assert_eq!(ann.post("/v1/jobs/1/resume", json!({}), &[]).status, 409);
    assert_eq!(ann.request("/v1/jobs/1/cancel", &["-XPOST"]).json(200)["affected"], 1);
    assert_eq!(
        (&cluster.job(1)["state"], &cluster.job(1)["priority"]),
        (&json!("cancelled"), &json!(-5))
    );
    assert_eq!(admin.post("/v1/hosts/local/close", json!({ "reason": "fan" }), &[]).status, 204);
    assert_eq!(cluster.host("local")["reason"], "fan");

    let as_ann = cluster.as_user("ann");
    for options in ["--name bob", "--admin"] {
        assert_has(
            &cluster.fails(&format!("{as_ann} access token {options}")),
            "only an administrator",
        );
    }
    assert_eq!(admin.with_token(&as_ann).get("/v1/token")["admin"], false);
    // The API server's own credential is good for no change.
    assert_has(
        &cluster.fails("--access state/apiserver.access submit -- true"),
        "acts for no user",
    );
}

#[test]
fn every_route_needs_a_token_of_this_cluster_that_has_not_expired() {
    let (cluster, other) = (Cluster::without_workers(WITH_API), Cluster::without_workers(""));
    let api = cluster.api();
    let expired = api.with_token("--expires 1ms");
    let foreign = Api { token: other.ok("access token").trim().into(), ..api.clone() };
    assert_has(
        &foreign.request("/v1/jobs", &[]).json(401).to_string(),
        "not one of this cluster's",
    );
    assert_has(&expired.request("/v1/jobs", &[]).json(401).to_string(), "expired");
    for (path, methods) in api.get("/openapi.json")["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let path = path.replace("{id}", "1").replace("{name}", "normal");
            let bare = api.request(&path, &["-X", &method.to_uppercase(), "-H", "Authorization:"]);
            assert_eq!(
                (bare.status, bare.header("www-authenticate")),
                (401, Some("Bearer")),
                "{path}"
            );
        }
    }
}

#[test]
fn a_bad_request_gets_a_4xx_that_names_the_field() {
    let cluster = Cluster::without_workers(WITH_API);
    let api = cluster.api();
    for (more, status, field, text) in [
        (json!({ "cpu": 2 }), 400, "cpu", "did you mean `cpus`"),
        (json!({ "cpus": [2] }), 400, "cpus", "a string or a number"),
        (json!({ "command": "true" }), 400, "command", "a list"),
        (json!({ "command": [] }), 422, "command", "is needed"),
        (json!({ "mem": "4" }), 422, "mem", "has no unit"),
        (json!({ "cwd": "here" }), 422, "cwd", "absolute"),
        (json!({ "queue": "norml" }), 422, "queue", "did you mean `normal`"),
        (json!({ "after_ok": [77] }), 422, "after_ok", "77"),
    ] {
        let job = xce_model::json::merged(json!({ "command": ["true"] }), more);
        let problem = api.post("/v1/jobs", job, &[]).json(status);
        assert_eq!(problem["field"], field, "{problem}");
        assert_has(problem["error"].as_str().unwrap(), text);
    }
    cluster.write("large.json", vec![b' '; (8 << 20) + 1]);
    let job = r#"{"command": ["true"]}"#;
    for (path, options, status, field) in [
        ("/v1/jobs?limit=0", &[][..], 400, "limit"),
        ("/v1/jobs?stat=done", &[], 400, "stat"),
        ("/v1/jobs/x", &[], 400, "id"),
        ("/v1/jobs", &["--json", "{"], 400, "body"),
        ("/v1/jobs", &["--json", "", "-H", "Content-Length: 8388609"], 413, "body"),
        ("/v1/jobs", &["--json", "@large.json", "-H", "Transfer-Encoding: chunked"], 413, "body"),
        ("/v1/jobs", &["--data", job], 415, "Content-Type"),
        ("/v1/jobs", &["--json", job, "-H", "Origin: http://127.0.0.1:1"], 403, "Origin"),
    ] {
        assert_eq!(api.request(path, options).json(status)["field"], field, "{path} {options:?}");
    }
    assert!(cluster.rows("jobs").is_empty());
}

#[test]
fn a_key_makes_a_change_safe_to_repeat_on_another_server() {
    let cluster = Cluster::with_cpus(1, "");
    let (lost, first) = cluster.apiserver("--listen 127.0.0.1:0");
    let (_kept, second) = cluster.apiserver("--listen 127.0.0.1:0");
    let key = ["-H", "Idempotency-Key: k1"];
    let job = json!({ "command": ["sh", "-c", gate("end")], "cwd": cluster.path("") });
    let submitted = first.post("/v1/jobs", job.clone(), &key).json(201);
    cluster.wait_for_state(1, "running");
    first.post("/v1/jobs/1/requeue", json!({}), &key).json(200);
    until("it runs again", || cluster.job(1)["attempt"] == 2);
    drop(lost);

    assert_eq!(second.post("/v1/jobs", job, &key).json(201), submitted);
    assert_eq!(second.post("/v1/jobs/1/requeue", json!({}), &key).json(200)["affected"], 1);
    assert_eq!(second.post("/v1/jobs", json!({ "command": ["false"] }), &key).status, 409);
    cluster.touch("end");
    assert_eq!((&cluster.done(1)["attempt"], cluster.rows("jobs --all").len()), (&json!(2), 1));
    until("the lost one is forgotten", || cluster.api().url == second.url);
}

#[test]
fn a_log_is_read_from_any_place_and_also_once_its_worker_has_left() {
    let cluster = Cluster::without_workers(WITH_API);
    let (api, worker) = (cluster.api(), cluster.worker("n1", ""));
    let id = cluster.submit("", &format!("seq 500000; {}; echo last", gate("end")));
    let mut followed = api.follow(&format!("/v1/jobs/{id}/logs?follow=true&tail=100"), &[]);
    followed.wait_for_log("500000\n");
    cluster.touch("end");
    assert!(followed.wait().success() && followed.log().ends_with("500000\nlast\n"));

    let (whole, path) = (cluster.read("xce-1.out"), "/v1/jobs/1/logs");
    assert!(api.request(path, &[]).body == whole);
    let start = (whole.len() - 12).to_string();
    for query in ["tail=12".into(), format!("offset={start}")] {
        let end = api.request(&format!("{path}?{query}"), &[]);
        assert_eq!((&*end.body, end.header("xce-offset")), ("500000\nlast\n", Some(&*start)));
    }
    drop(worker);
    cluster.wait_for_host("n1", "unavail");
    assert!(api.request(&format!("{path}?follow=true"), &[]).body == whole);
    let end = api.request(&format!("{path}?tail=12"), &[]);
    assert_eq!((&*end.body, end.header("xce-offset")), ("500000\nlast\n", Some(&*start)));
    assert_eq!(api.with_token("--name ann").request(path, &[]).status, 403);
}

#[test]
fn a_log_that_is_not_its_owner_s_file_here_is_read_only_by_a_worker_of_the_job_s_queue() {
    crate::harness::needs_root();
    let cluster =
        Cluster::without_workers(&format!("{WITH_API}[[queue]]\nname = 'a'\nhosts = ['n*']"));
    let (api, first) = (cluster.api().with_token("--name nobody"), cluster.worker("n1", ""));
    cluster.done(cluster.submit(&cluster.as_user("nobody"), "echo hello"));
    std::os::unix::fs::chown(cluster.path("xce-1.out"), Some(0), None).unwrap();
    let mode = |mode| {
        let permissions = std::os::unix::fs::PermissionsExt::from_mode(mode);
        std::fs::set_permissions(cluster.path("xce-1.out"), permissions).unwrap();
    };
    mode(0o644);
    drop(first);
    cluster.wait_for_host("n1", "unavail");
    let _outside = cluster.worker("m1", "");
    assert_eq!(api.request("/v1/jobs/1/logs", &[]).status, 409);
    let _inside = cluster.worker("n2", "");
    assert_eq!(api.request("/v1/jobs/1/logs?tail=3", &[]).body, "lo\n");
    assert_eq!(cluster.ok("logs 1"), "hello\n");
    mode(0o600);
    assert_eq!(api.request("/v1/jobs/1/logs", &[]).status, 409);
}

#[test]
fn a_running_job_s_use_is_measured_for_its_owner() {
    let cluster = Cluster::with_cpus(1, WITH_API);
    let api = cluster.api();
    let hog =
        "perl -e '$x = 1 x shift; 1 until (times)[0] > 0.3; mkdir q(held); sleep 600' 50000000";
    let id = cluster.submit("", &format!("{hog} & {}", gate("end")));
    let path = format!("/v1/jobs/{id}/usage");
    until("it holds its memory", || cluster.path("held").exists());
    cluster.wait_for_state(id, "running");
    until("its start is known", || api.request(&path, &[]).status == 200);
    let [mem, cpu_time, run_time] =
        ["mem", "cpu_time", "run_time"].map(|it| api.get(&path)[it].as_f64().unwrap());
    assert!(
        (5e7..2e8).contains(&mem) && cpu_time >= 0.3 && run_time >= 0.3,
        "{mem} {cpu_time} {run_time}"
    );
    assert_eq!(api.with_token("--name ann").request(&path, &[]).status, 403);
    cluster.touch("end");
    assert!(cluster.done(id)["attempts"][0]["cpu_time"].as_f64().unwrap() >= cpu_time);
    assert_eq!(api.request(&path, &[]).status, 409);
}

#[test]
fn beyond_loopback_it_needs_tls() {
    let mut cluster = Cluster::unstarted("apiserver.listen = '0.0.0.0:0'");
    let refusal = Ran::of(cluster.command("xced").args(["-c", "controller.conf"])).failed();
    assert_has(&refusal, "is not on loopback");

    cluster.make_api_certificate();
    cluster.configure(&format!(
        "{WITH_API}apiserver.tls_cert = 'cert.pem'\napiserver.tls_key = 'key.pem'"
    ));
    cluster.start_controller();
    let api = cluster.api();
    assert!(api.url.starts_with("https://127.0.0.1:"));
    assert_eq!(api.request("/v1/queues", &["--cacert", "cert.pem"]).json(200)[0]["name"], "normal");
}

#[test]
fn xced_starts_its_api_server_again_and_takes_it_along() {
    use rustix::process::Signal;

    let mut cluster = Cluster::without_workers(WITH_API);
    let running = |cluster: &Cluster| {
        let is_it = |pid: &u32| {
            std::fs::read_to_string(format!("/proc/{pid}/comm"))
                .is_ok_and(|it| it == "xce-apiserver\n")
        };
        cluster.processes().into_iter().find(is_it)
    };
    let first = running(&cluster).unwrap();
    crate::harness::signal(first, Signal::KILL);
    until("there is another", || running(&cluster).is_some_and(|pid| pid != first));
    assert_eq!(cluster.api().request("/healthz", &[]).body, "ok\n");
    cluster.stop_controller(Signal::KILL);
    until("it has gone", || running(&cluster).is_none());
}

#[test]
fn functions_are_submitted_in_bulk_awaited_and_read() {
    let cluster = crate::functions::with_library(Cluster::with_cpus(2, WITH_API));
    let (api, cwd, function) = (cluster.api(), cluster.path(""), "./libf.so:echo");
    let inputs = Vec::from_iter((0..20_000).map(|n| n.to_string()));
    let mut body = json!({ "jobs": [
        { "function": function, "cwd": cwd, "inputs": inputs },
        { "function": function, "cwd": cwd, "inputs_hex": ["ff00", ""], "array": "5,7", "hold": true },
    ]});
    cluster.write("body", body.to_string());
    for _ in 0..2 {
        let created = api.request("/v1/bulk", &["--json", "@body", "-H", "Idempotency-Key: once"]);
        assert_eq!(created.json(201)["ids"], json!([1, 2]));
    }
    let fewer = json!({ "jobs": [body["jobs"][0]] });
    cluster.write("body", fewer.to_string());
    api.request("/v1/bulk", &["--json", "@body", "-H", "Idempotency-Key: once"]).json(409);
    assert_eq!(api.get("/v1/jobs/1/wait")["state"], "done");
    let (mut texts, mut next) = (Vec::new(), Some("/v1/jobs/1/results".to_owned()));
    while let Some(path) = next {
        let page = api.request(&path, &[]);
        texts.extend(page.json(200).as_array().unwrap().iter().map(|row| row["text"].clone()));
        next = page.header("link").map(|link| link[1..].split('>').next().unwrap().into());
    }
    assert!(texts == inputs);

    assert_eq!(
        api.request("/v1/jobs/2/wait?timeout=0", &[]).json(408)["error"],
        "job 2 is still held"
    );
    cluster.ok("release 2");
    api.get("/v1/jobs/2_5/wait");
    assert_eq!(api.get("/v1/jobs/2_5/results")[0]["hex"], "ff00");

    (body["jobs"][0]["inputs"], body["jobs"][1]["mem"]) = (json!(["a"]), json!("4"));
    assert_eq!(api.post("/v1/bulk", body, &[]).json(422)["field"], "jobs[1].mem");
    assert_eq!(cluster.rows("jobs --all").len(), 2);
}

#[test]
fn one_verb_acts_on_many_jobs_and_lists_those_that_refuse() {
    let cluster = Cluster::without_workers(WITH_API);
    let api = cluster.api();
    cluster.submit("--array 1-3", "true");
    cluster.submit("--hold", "true");
    let held = api.post("/v1/bulk/hold", json!({ "ids": ["1_1", "1_3", 2, 9] }), &[]).json(200);
    let refused = Vec::from_iter(held["refused"].as_array().unwrap().iter().map(|it| &it["id"]));
    assert_eq!((&held["affected"], refused), (&json!(2), vec![&json!(2), &json!(9)]));
    let update = json!({ "ids": [1, 2], "priority": -4 });
    assert_eq!(api.post("/v1/bulk", update, &["-X", "PATCH"]).json(200)["affected"], 4);
    let only_held = json!({ "ids": [1, 2], "state": ["held"] });
    assert_eq!(api.post("/v1/bulk/cancel", only_held, &[]).json(200)["affected"], 3);
    assert_eq!(
        Vec::from_iter(
            cluster.rows("jobs --elements --state pending").iter().map(|it| &it["index"])
        ),
        [2]
    );
}

#[test]
fn a_graph_runs_its_steps_in_order() {
    let cluster = Cluster::with_cpus(2, WITH_API);
    let (api, cwd) = (cluster.api(), cluster.path(""));
    let step =
        |script: &str, after: &[u32]| json!({ "script": script, "cwd": cwd, "after": after });
    let steps = [
        step("echo 1 > a", &[]),
        step("cat a a > b", &[0]),
        step("false", &[1]),
        step("true", &[2]),
    ];
    let created = api.post("/v1/flows", json!({ "name": "four", "steps": steps }), &[]);
    assert_eq!(created.json(201)["ids"], json!([1, 2, 3, 4]));
    assert_eq!(api.get("/v1/jobs/4/wait")["state"], "cancelled");
    assert_eq!(
        (cluster.read("b"), &api.get("/v1/flows/1")["name"]),
        ("1\n1\n".into(), &json!("four"))
    );
    let circle = api.post("/v1/flows", json!({ "steps": [step("true", &[0])] }), &[]);
    assert_has(circle.json(422)["error"].as_str().unwrap(), "not an earlier one");
}
