//! The handle that the parts of an attached session share.

use xce_model::JobId;
use xceclient::{Client, Waker};

/// The attached job, the client that asks about it, and the waker that all answers wake.
pub struct AttachedJob {
    pub client: Client,
    pub waker: Waker,
    pub id: JobId,
}
