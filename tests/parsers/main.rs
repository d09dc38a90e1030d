//! The parsers under damaged input, from a fixed seed, and under the largest input that they can
//! be given. `XCE_CORPUS=FOLDER` also writes the samples out, for the fuzzers to start from.

mod checks;
mod frames;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::Path;

use xce_model::job::OPTIONS;
use xce_model::limits::SCRIPT_BYTES;

const MIB: isize = 1 << 20;
const CASES: usize = 20_000;
const SPLICES: [&[u8]; 14] = [
    b"0",
    b"-",
    b"4294967295",
    b"18446744073709551616",
    b"1e308",
    b":",
    b",",
    b"[",
    b"]",
    b"\n",
    b"\x1b",
    b"\xff",
    b"\xfd\xff\xff\xff\xff\xff\xff\xff\x7f",
    "é".as_bytes(),
];

thread_local! {
    /// The bytes that this thread has allocated and not freed, now and at most.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(change: isize) {
    let (now, most) = HELD.get();
    HELD.set((now + change, most.max(now + change)));
}

// SAFETY: every call is passed on to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[track_caller]
fn run_within(most: isize, check: fn(&[u8]), bytes: &[u8]) {
    HELD.set((0, 0));
    let passed = std::panic::catch_unwind(|| check(bytes)).is_ok();
    let (peak, start) = (HELD.get().1, bytes[..bytes.len().min(2000)].escape_ascii());
    assert!(passed && peak <= most, "with a peak of {} MiB, on: {start}", peak / MIB);
}

fn damage(name: &str, check: fn(&[u8]), samples: &[impl AsRef<[u8]>]) {
    let samples: Vec<_> = samples.iter().map(AsRef::as_ref).collect();
    if let Some(corpus) = std::env::var_os("XCE_CORPUS") {
        let folder = Path::new(&corpus).join(name);
        std::fs::create_dir_all(&folder).unwrap();
        (0..)
            .zip(&samples)
            .for_each(|(n, bytes)| std::fs::write(folder.join(format!("{n}")), bytes).unwrap());
    }
    let mut dice = fastrand::Rng::with_seed(1);
    for sample in samples.iter().cycle().take(CASES) {
        let mut bytes = sample.to_vec();
        for _ in 0..dice.usize(..4) {
            let start = dice.usize(..=bytes.len());
            let end = bytes.len().min(start + dice.usize(..3));
            let (other, byte) = (samples[dice.usize(..samples.len())], [dice.u8(..)]);
            let choices = [
                &[][..],
                &byte,
                SPLICES[dice.usize(..SPLICES.len())],
                &other[dice.usize(..=other.len())..],
            ];
            bytes.splice(start..end, choices[dice.usize(..choices.len())].iter().copied());
        }
        run_within(160 * MIB, check, &bytes);
    }
}

#[test]
fn frames() {
    damage("frames", checks::frames, &frames::samples());
}

#[test]
fn options() {
    let values = [
        "2",
        "2:4",
        "4G",
        "1:30:00",
        "2h30m",
        "1-100:2,7%4",
        "k=2",
        "1,2_3",
        "22:00",
        "0.5",
        "USR1",
        "l:s",
    ];
    let picks = 0..OPTIONS.len() as u8;
    let samples =
        picks.flat_map(|pick| values.map(|value| [&[pick], value.as_bytes(), b"\n"].concat()));
    damage("options", checks::options, &samples.collect::<Vec<_>>());
}

#[test]
fn directives() {
    damage(
        "directives",
        checks::directives,
        &[
            "#!/bin/sh\n#XCE --cpus 2 --mem=4G\n#XCE --name 'a b' --hold --cwd /\n\necho\n",
            "\u{feff}#!/bin/sh\r\n#xce --array 1-9%2 --tasks 2:4 --time 1:00:00\r\ntrue\r\n",
            "#!/bin/sh\n#SBATCH -N2 --ntasks=4 -t 1-02:00 --mem 4G -w n[1-2]\n#SBATCH --gres=gpu:a:1 --begin=now+1hour\n",
        ],
    );
}

#[test]
fn host_lists() {
    damage(
        "host_lists",
        checks::host_lists,
        &["n[01-03,7],m2", "r[1-2]n[8-11]x a,b", "n9,n10,n010"],
    );
}

#[test]
fn pmi() {
    damage(
        "pmi",
        checks::pmi,
        &[
            "cmd=init pmi_version=1 pmi_subversion=1\ncmd=get_maxes\ncmd=get_my_kvsname\n",
            "cmd=put kvsname=k key=a value=b\ncmd=barrier_in\ncmd=get kvsname=k key=a\n",
            "mcmd=spawn\nnprocs=1\nendcmd\ncmd=lookup_name service=s\ncmd=abort exitcode=3\n",
        ],
    );
}

#[test]
fn traces() {
    damage(
        "traces",
        checks::traces,
        &["; MaxProcs: 64\n1 0 5 100 40 -1 -1 40 200 -1 1 3 1 1 1 1 -1 -1\r\n\
         2 10 5 50.5 64 -1 -1 -1 -1 -1 1 4 1 1 1 1 -1 -1\n3 20 0 9 1 -1 -1 1 5 -1 1 3 1 1 1 1 -1 -1\n"],
    );
}

#[test]
fn the_largest_input_takes_bounded_memory() {
    for frame in frames::with_endless_lists() {
        run_within(160 * MIB, checks::frames, &frame);
    }
    let flood = format!("#!/bin/sh\n#XCE{}", " --array 0-4294967295".repeat(SCRIPT_BYTES / 22));
    run_within(64 * MIB, checks::directives, flood.as_bytes());
    run_within(64 * MIB, checks::host_lists, format!("{}[1-99999]", "n".repeat(60_000)).as_bytes());
    run_within(
        64 * MIB,
        checks::host_lists,
        format!("n[1-99999]{}", "n".repeat(60_000)).as_bytes(),
    );
    let puts: String = (0..100_000)
        .map(|key| format!("cmd=put key={key} value={:1000}\n", "v".repeat(1000)))
        .collect();
    run_within(64 * MIB, checks::pmi, puts.as_bytes());
}
