//! How XCE's programs talk to each other: the codec, messages and their frames, access files, and
//! TLS links.

pub mod codec;
pub mod message;
pub mod net;
