//! What a step left at its outputs, for the hosts that come after it.
//!
//! A receipt's path is new with each run, so a lagging host may miss it but never sees an old one.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bstr::BString;
use serde::{Deserialize, Serialize};
use xce_model::JobId;
use xce_model::job::Digest;
use xce_protocol::codec;

use crate::lag::refresh_folder_of;
use crate::{Content, Result, Sighting, Store, wait_for_view};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// Each output's absolute path, and what was there when the step ended.
    pub sightings: Vec<(String, Sighting)>,
    /// The outputs' contents, if the step succeeded.
    pub(crate) contents: Option<Vec<Content>>,
    /// The paths that links in the outputs lead through.
    pub(crate) link_targets: Vec<BString>,
}

impl Receipt {
    pub fn digests(&self) -> impl Iterator<Item = Digest> {
        self.contents.iter().flatten().map(Content::digest)
    }

    /// Whether a link in the step's outputs depends on this real path.
    pub fn links_to(&self, path: &Path) -> bool {
        let mut targets =
            self.link_targets.iter().map(|target| Path::new(OsStr::from_bytes(target)));
        targets.any(|target| target.starts_with(path) || path.starts_with(target))
    }
}

impl Store {
    fn receipt_path(&self, run: &str, job: JobId) -> PathBuf {
        self.run_folder(run).join(job.to_string())
    }

    pub fn receipt(&self, run: &str, job: JobId) -> Option<Receipt> {
        codec::decode(&self.read_checked(&self.receipt_path(run, job))?).ok()
    }

    /// Waits for the receipt of a step that has succeeded.
    pub fn await_receipt(
        &self,
        run: &str,
        job: JobId,
        deadline: Instant,
        must_stop: &mut dyn FnMut() -> bool,
    ) -> Option<Receipt> {
        wait_for_view(deadline, must_stop, |_| {
            let receipt = self.receipt(run, job).filter(|receipt| receipt.contents.is_some());
            if receipt.is_none() {
                refresh_folder_of(&self.receipt_path(run, job));
            }
            receipt
        })
    }

    pub(crate) fn add_receipt(&self, run: &str, job: JobId, receipt: &Receipt) -> Result<()> {
        self.overwrite_checked(&self.receipt_path(run, job), &codec::encode(receipt))
    }
}
