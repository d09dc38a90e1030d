//! The handle that the parts of an attached session share.

use xce_model::JobId;
use xceclient::{Bell, Client};

/// The job, and the way to ask about it.
pub struct Attached {
    pub client: Client,
    pub bell: Bell,
    pub id: JobId,
}
