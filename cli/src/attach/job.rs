//! The handle that the parts of an attached session share.

use xce_model::JobId;
use xceclient::{Bell, Client};

/// The attached job, the client that asks about it, and the waker that all answers wake.
pub struct AttachedJob {
    pub client: Client,
    pub bell: Bell,
    pub id: JobId,
}
