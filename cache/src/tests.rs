use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use xce_model::job::{Files, FlowId, FlowOutput};
use xce_model::units::Size;

use super::*;

struct Bench {
    folder: tempfile::TempDir,
    store: Store,
    files: Files,
}

impl Bench {
    /// A step from `in` to `output`.
    fn new(output: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::create(&folder.path().join("cache")).unwrap();
        let (path, is_folder) = (output.trim_end_matches('/').into(), output.ends_with('/'));
        let outputs = vec![FlowOutput { path, is_folder, is_intermediate: false }];
        fs::write(folder.path().join("in"), "1").unwrap();
        Self {
            folder,
            store,
            files: Files { inputs: vec!["in".into()], outputs, ..Files::default() },
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn claim(&self) -> Option<OutputClaim<'_>> {
        OutputClaim::take(&self.store, &self.files, self.folder.path()).unwrap().ok()
    }

    /// Runs the step unless its result is cached, and returns whether it had to run.
    fn run(&self, step: impl FnOnce()) -> Result<bool> {
        let (mut claim, mut never) = (self.claim().unwrap(), || false);
        let hasher = &mut ContentHasher::new(&self.store, &mut never);
        if claim.reuse(hasher, FlowId::default())? {
            return Ok(false);
        }
        claim.clear(hasher)?;
        step();
        match claim.commit(hasher)? {
            Commit::Done => Ok(true),
            Commit::NotCached(why) => Err(Error(why)),
        }
    }

    fn spoil(&self, part: &str) {
        for entry in fs::read_dir(self.path("cache").join(part)).unwrap() {
            let path = entry.unwrap().path();
            let mut bytes = fs::read(&path).unwrap();
            *bytes.last_mut().unwrap() ^= 1;
            fs::write(path, bytes).unwrap();
        }
    }
}

#[test]
fn a_folder_comes_back_with_its_links_and_permissions() {
    let bench = Bench::new("out/");
    let make = || {
        fs::create_dir_all(bench.path("out/empty")).unwrap();
        bench.write("out/tool", "#!");
        fs::set_permissions(bench.path("out/tool"), PermissionsExt::from_mode(0o750)).unwrap();
        symlink("tool", bench.path("out/link")).unwrap();
    };
    assert_eq!(bench.run(make), Ok(true));
    bench.write("out/tool", "altered");
    bench.write("out/stray", "");
    assert_eq!(bench.run(|| ()), Ok(false));
    assert_eq!(fs::read(bench.path("out/link")).unwrap(), b"#!");
    assert_eq!(bench.path("out/tool").metadata().unwrap().permissions().mode() & 0o777, 0o750);
    assert!(bench.path("out/empty").is_dir() && !bench.path("out/stray").exists());
}

#[test]
fn damage_to_the_cache_costs_one_rerun() {
    for part in ["objects", "results"] {
        let bench = Bench::new("out");
        let make = || bench.write("out", "good");
        assert_eq!(bench.run(make), Ok(true));
        bench.spoil(part);
        for has_to_run in [true, false] {
            fs::remove_file(bench.path("out")).unwrap();
            assert_eq!(bench.run(make), Ok(has_to_run), "{part}");
            assert_eq!(fs::read(bench.path("out")).unwrap(), b"good");
        }
    }
}

#[test]
fn a_result_is_not_stored_if_its_input_changed_meanwhile() {
    let bench = Bench::new("out");
    let raced = bench.run(|| {
        for name in ["in", "out"] {
            bench.write(name, "22");
        }
    });
    assert_eq!(raced.unwrap_err().0, "an input changed while the step ran: in");
    bench.write("in", "1");
    assert_eq!(bench.run(|| bench.write("out", "1")), Ok(true));
}

#[test]
fn a_folder_is_never_removed_in_place_of_a_file() {
    let bench = Bench::new("data");
    fs::create_dir_all(bench.path("data/precious")).unwrap();
    assert!(bench.run(|| ()).unwrap_err().0.contains("must end in /"));
    assert!(bench.path("data/precious").exists());
}

#[test]
fn one_claim_at_a_time() {
    let bench = Bench::new("out");
    let first = bench.claim();
    assert!(first.is_some() && bench.claim().is_none());
    drop(first);
    assert!(bench.claim().is_some());
}

#[test]
fn a_remembered_hash_serves_only_its_own_version() {
    let bench = Bench::new("out");
    bench.store.remember_hash(&bench.path("in"), &[1; 32], &[2; 32]);
    let recall = |version| bench.store.recall_hash(&bench.path("in"), &[version; 32]);
    assert_eq!([1, 3].map(recall), [Some([2; 32]), None]);
}

#[test]
fn trimming_keeps_the_latest_result_and_then_only_its_record() {
    let bench = Bench::new("out");
    for text in ["old", "newer"] {
        bench.write("in", text);
        assert_eq!(bench.run(|| bench.write("out", text)), Ok(true));
    }
    let trimmed = bench.store.trim(Retention::default()).unwrap();
    assert_eq!((trimmed.results_removed, trimmed.results_kept, trimmed.kept), (1, 1, Size(5)));

    bench.store.trim(Retention { max_size: Some(Size(4)), ..Retention::default() }).unwrap();
    assert_eq!(fs::read_dir(bench.path("cache/objects")).unwrap().count(), 0);
    assert_eq!(bench.run(|| ()), Ok(false));
}

#[test]
fn only_a_private_folder_of_its_own_can_be_a_cache() {
    let bench = Bench::new("out");
    assert!(Store::create(bench.folder.path()).err().unwrap().0.contains("holds other files"));
    fs::set_permissions(bench.store.root(), PermissionsExt::from_mode(0o770)).unwrap();
    assert!(Store::open(bench.store.root()).err().unwrap().0.contains("chmod 700"));
}

#[test]
fn a_folder_counts_by_what_its_links_lead_to_even_if_they_loop() {
    let bench = Bench::new("out");
    for folder in ["data", "elsewhere"] {
        fs::create_dir(bench.path(folder)).unwrap();
    }
    for (target, link) in
        [("../elsewhere", "data/more"), ("../data", "elsewhere/back"), ("..", "data/up")]
    {
        symlink(target, bench.path(link)).unwrap();
    }
    let digest = |text| {
        bench.write("elsewhere/file", text);
        ContentHasher::new(&bench.store, &mut || false)
            .hash_path(&bench.path("data"))
            .unwrap()
            .digest()
    };
    let [first, changed, again] = ["1", "2", "1"].map(digest);
    assert!(first != changed && first == again);
}

#[test]
fn a_part_of_a_folder_is_what_hashing_that_part_gives() {
    let (bench, mut never) = (Bench::new("out/"), || false);
    // As bytes, `a-b` and `a.b` would sort between `a` and `a/b`.
    for folder in ["out/a/b", "out/a-b", "out/c"] {
        fs::create_dir_all(bench.path(folder)).unwrap();
    }
    for file in ["out/a/b/x", "out/a/y", "out/a-b/x", "out/a.b", "out/c.d", "out/z"] {
        bench.write(file, file);
    }
    symlink("../a", bench.path("out/c/link")).unwrap();
    let mut hasher = ContentHasher::new(&bench.store, &mut never);
    let whole = hasher.hash_path(&bench.path("out")).unwrap();
    for name in ["a", "a/b", "a/b/x", "a/y", "a-b", "a-b/x", "a.b", "c.d", "z"] {
        let part = hasher.hash_path(&bench.path("out").join(name)).unwrap();
        assert_eq!(whole.part(name), Some(Some(part)), "{name}");
    }
    for missing in ["0", "a/c", "c/m", "zz"] {
        assert_eq!(whole.part(missing), Some(None), "{missing}");
    }
    for linked in ["c", "c/link", "c/link/b/x"] {
        assert_eq!(whole.part(linked), None, "{linked}");
    }
}

#[test]
fn a_view_shows_what_was_seen_or_anything_later() {
    let bench = Bench::new("out");
    let (path, survey) = (bench.path("in"), bench.store.survey(&bench.path("in")));
    let later = survey.changed_at + std::time::Duration::from_secs(60);
    let shows = |version, at| bench.store.shows(&path, Sighting { version, at });
    assert!(shows(survey.version, later) && shows(7, survey.changed_at));
    assert!(!shows(7, later) && !shows(0, later));
    fs::remove_file(&path).unwrap();
    assert!(shows(0, later) && shows(7, survey.changed_at) && !shows(7, later));
}

#[test]
fn a_link_keeps_its_target_in_use_even_if_the_path_is_not_utf8() {
    use std::os::unix::ffi::OsStrExt;
    let target: &[u8] = b"/caf\xe9/reads";
    let receipt = Receipt { link_targets: vec![target.into()], ..Receipt::default() };
    assert!(receipt.links_to(Path::new(std::ffi::OsStr::from_bytes(target))));
    assert!(!receipt.links_to(Path::new("/other")));
}
