//! What the API server's readers cost the controller, and how it answers with a million jobs.

mod common;

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use common::harness::{Api, Cluster, WITH_API, until};
use common::load::cpu_ms;
use common::{is_wanted, spread};
use xce_model::job::{JobOption, JobSpec};
use xce_protocol::message::JobVerb;

const ROUNDS: usize = 5;
const TASKS: usize = 10_000;
/// Of each kind.
const READERS: usize = 200;
/// Pages that show the running array itself, and so also ask for its elements.
const CLOSE_READERS: u32 = 10;
const PAGE_REFRESH: Duration = Duration::from_secs(2);

/// The array of the launch benchmark. Returns the controller's CPU time once `settle` is over.
fn array(cluster: &Cluster, settle: impl FnOnce()) -> f64 {
    let before = cpu_ms(cluster.controller().pid());
    cluster.ok(&format!("submit --wait --array 1-{TASKS} --stdout none -- /bin/true"));
    settle();
    cpu_ms(cluster.controller().pid()) - before
}

fn open(api: &Api, path: &str) -> TcpStream {
    let mut socket = TcpStream::connect(api.url.trim_start_matches("http://")).unwrap();
    write!(socket, "GET {path} HTTP/1.0\r\nAuthorization: Bearer {}\r\n\r\n", api.token).unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    assert_eq!(&status[9..], b"200");
    socket
}

/// Reads to the end, and counts itself in `complete` once it has had at least this many bytes.
fn read_all(mut socket: &TcpStream, enough: usize, complete: &AtomicUsize) {
    let (mut buffer, mut had) = (vec![0; 1 << 18], 0);
    while let Ok(more @ 1..) = socket.read(&mut buffer) {
        if had < enough && had + more >= enough {
            complete.fetch_add(1, Ordering::Relaxed);
        }
        had += more;
    }
}

/// What the page of the array that is submitted next asks for, until `is_over`.
fn look_closely(api: &Api, id: u64, is_over: &AtomicBool) {
    while !is_over.load(Ordering::Relaxed) {
        for path in
            [format!("/{id}"), format!("/{id}/why"), format!("?id={id}&elements=true&limit=200")]
        {
            std::io::copy(&mut open(api, &format!("/v1/jobs{path}")), &mut std::io::sink())
                .unwrap();
        }
        std::thread::sleep(PAGE_REFRESH);
    }
}

fn array_with_readers(api: &Api, close_readers: u32) -> f64 {
    let (id, is_over) = (
        api.cluster.rows("jobs --all --limit 1")[0]["id"].as_u64().unwrap() + 1,
        &AtomicBool::new(false),
    );
    let sockets = Vec::from_iter(
        (0..READERS).map(|_| ["/v1/events", "/v1/overview"].map(|it| open(api, it))),
    );
    let complete = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for [events, page] in &sockets {
            // Each task has two events, of over 130 bytes each.
            scope.spawn(|| read_all(events, TASKS * 2 * 130, &complete));
            scope.spawn(|| read_all(page, 1000, &complete));
        }
        for reader in 1..=close_readers {
            scope.spawn(move || {
                std::thread::sleep(PAGE_REFRESH * reader / close_readers);
                look_closely(api, id, is_over);
            });
        }
        let all_served = || complete.load(Ordering::Relaxed) == 2 * READERS;
        let cost = array(api.cluster, || until("every reader has had its share", all_served));
        is_over.store(true, Ordering::Relaxed);
        sockets.iter().flatten().for_each(|socket| socket.shutdown(Shutdown::Both).unwrap());
        cost
    })
}

fn streams() {
    let cores = std::thread::available_parallelism().unwrap().get() as u32;
    let cluster = Cluster::with_cpus(cores, WITH_API);
    let api = cluster.api();
    // So that the pages have their hundred newest jobs.
    (0..100).for_each(|_| drop(cluster.ok("submit --stdout none -- /bin/true")));
    let (mut alone, mut watched) = (Vec::new(), [Vec::new(), Vec::new()]);
    for _ in 0..ROUNDS {
        alone.push(array(&cluster, || ()));
        watched[0].push(array_with_readers(&api, 0));
        watched[1].push(array_with_readers(&api, CLOSE_READERS));
    }
    println!("The controller's CPU ms for an array of {TASKS} /bin/true, in {ROUNDS} rounds");
    println!("  with no reader: {}", spread(&alone, 0));
    for (watched, close) in watched.iter().zip([0, CLOSE_READERS]) {
        let ratios =
            Vec::from_iter(watched.iter().zip(&alone).map(|(with, without)| with / without));
        println!(
            "  with {READERS} event streams and {READERS} pages, {close} of them on the array:"
        );
        println!("    {}; ratio {}", spread(watched, 0), spread(&ratios, 2));
    }
}

fn million() {
    let cluster = Cluster::without_workers(WITH_API);
    let client = common::client(&cluster);
    for batch in 0..500 {
        let mut spec = JobSpec::command(["/bin/true"]).unwrap();
        spec.options.extend([JobOption::Hold, JobOption::Name(format!("batch-{batch}-x").into())]);
        let ids = client.submit(vec![spec; 2000]).wait().unwrap().ids;
        if batch < 450 {
            client
                .control(JobVerb::Cancel, ids.into_iter().map(Into::into).collect(), Vec::new())
                .wait()
                .unwrap();
        }
    }
    let api = cluster.api();
    println!("A page of 200 from 100,000 held jobs and 900,000 in history, with curl, ms");
    for query in ["", "&after=500000", "&state=cancelled", "&search=H-3", "&search=batch-0-"] {
        let time = |_| {
            let (started, mut next) =
                (Instant::now(), format!("/v1/jobs?all=true&newest_first=true&limit=200{query}"));
            loop {
                let page = api.request(&next, &[]);
                if page.json(200).as_array().unwrap().len() == 200 {
                    return 1e3 * started.elapsed().as_secs_f64();
                }
                next = page
                    .header("link")
                    .map(|link| link[1..link.find('>').unwrap()].into())
                    .unwrap();
            }
        };
        println!(
            "  {:24} {}",
            format!("newest{query}"),
            spread(&Vec::from_iter((0..5).map(time)), 0)
        );
    }
}

fn main() {
    let parts: [(&str, fn()); 2] = [("streams", streams), ("million", million)];
    parts.into_iter().filter(|(name, _)| is_wanted(name)).for_each(|(_, part)| part());
}
