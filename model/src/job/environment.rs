//! What a job inherits from the process that submitted it.

use bstr::{BStr, BString, ByteSlice};
use serde::{Deserialize, Serialize};

use crate::limits::ENVIRONMENT_BYTES;
use crate::units::Size;
use crate::user_policy::Lineage;
use crate::{Invalid, invalid};

/// Byte strings in one allocation, each ended by a NUL, as `execve` takes them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Words(BString);

impl Words {
    /// Fails if a word holds a NUL.
    pub fn new<W: AsRef<[u8]>>(words: impl IntoIterator<Item = W>) -> Result<Self, Invalid> {
        let mut joined = BString::default();
        for word in words {
            if word.as_ref().contains(&0) {
                return Err(invalid!("an argument or variable cannot hold a NUL byte"));
            }
            joined.extend_from_slice(word.as_ref());
            joined.push(0);
        }
        Ok(Self(joined))
    }

    pub fn iter(&self) -> impl Iterator<Item = &BStr> {
        self.c_strings().map(|word| word.to_bytes().as_bstr())
    }

    pub fn c_strings(&self) -> impl Iterator<Item = &std::ffi::CStr> {
        let words = self.0.split_inclusive(|&byte| byte == 0);
        words.filter_map(|word| std::ffi::CStr::from_bytes_with_nul(word).ok())
    }

    pub fn byte_len(&self) -> usize {
        self.0.len()
    }
}

/// A submitter's variables, umask and limits. The controller stores equal environments once.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    /// Each variable is written as `NAME=value`.
    pub variables: Words,
    /// Without a umask, the job gets the worker's.
    pub umask: Option<u32>,
    pub limits: Vec<ResourceLimit>,
    /// The credential that submitted the job, with those that issued it. The controller fills this
    /// in, and the job's own credential ends with any of them.
    pub issuers: Lineage,
}

/// A soft limit of the submitter's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceLimit {
    /// A position in `xce_system::INHERITED_LIMITS`, since Linux's numbers differ by processor.
    pub resource: u8,
    /// The soft limit, or `None` for unlimited.
    pub soft: Option<u64>,
}

impl Environment {
    pub fn check(&self) -> Result<(), Invalid> {
        let (size, most) = (self.variables.byte_len(), ENVIRONMENT_BYTES);
        if size > most {
            let (size, most) = (Size(size as u64), Size(most as u64));
            return Err(invalid!("the environment is {size}; the limit is {most}"));
        }
        match self.limits.len() > usize::from(u8::MAX) {
            true => Err(invalid!("the environment has too many resource limits")),
            false => Ok(()),
        }
    }
}

/// Environments hold secrets, which must not reach a log.
impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Environment({} bytes)", self.variables.byte_len())
    }
}
