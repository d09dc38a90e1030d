//! Every null check, and every use of a raw pointer that C hands over.

use std::ffi::{CStr, c_char};
use std::ptr::{self, NonNull};

use xce_model::text::printable;
use xce_model::{JobId, JobRef, invalid};

use super::status::{CError, CResult, xce_status};

/// As an index: the job itself, or the whole of an array.
pub const XCE_WHOLE_JOB: i64 = -1;

pub(super) fn required<T>(value: Option<T>, name: &str) -> CResult<T> {
    value.ok_or_else(|| CError(xce_status::XCE_NULL_ARGUMENT, format!("`{name}` is NULL")))
}

/// A string argument. Having one vouches for its pointer, so that using it is safe.
#[derive(Clone, Copy)]
pub(super) struct CText<'a> {
    value: Option<&'a CStr>,
    name: &'static str,
}

impl<'a> CText<'a> {
    /// # Safety
    /// `pointer` is NULL or a C string that outlives `'a`.
    pub unsafe fn new(pointer: *const c_char, name: &'static str) -> Self {
        // SAFETY: the pointer is not NULL, and the caller vouches for the rest.
        Self { value: (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }), name }
    }

    pub fn optional_bytes(self) -> Option<&'a [u8]> {
        self.value.map(CStr::to_bytes)
    }

    pub fn bytes(self) -> CResult<&'a [u8]> {
        required(self.optional_bytes(), self.name)
    }

    pub fn optional_string(self) -> CResult<Option<String>> {
        self.value.map(|_| self.string()).transpose()
    }

    pub fn string(self) -> CResult<String> {
        let bytes = self.bytes()?;
        let not_utf8 = |_| invalid!("`{}` is not UTF-8: {}", self.name, printable(bytes)).into();
        String::from_utf8(bytes.into()).map_err(not_utf8)
    }
}

/// The strings of a NULL-terminated list, or `None` if the list itself is NULL.
///
/// # Safety
/// `list` is NULL or such a list, which outlives `'a`.
pub(super) unsafe fn strings<'a>(list: *const *const c_char) -> Option<Vec<&'a [u8]>> {
    let list = NonNull::new(list.cast_mut())?;
    // SAFETY: reading stops at the NULL that ends the list, and all before it are C strings.
    let entry = |position| unsafe { CText::new(list.add(position).read(), "").optional_bytes() };
    Some((0..).map_while(entry).collect())
}

/// The values in a C array, or `None` if the array is NULL.
///
/// # Safety
/// `array` is NULL or holds `count` values that outlive `'a`.
pub(super) unsafe fn values<'a, T>(array: *const T, count: usize) -> Option<&'a [T]> {
    // SAFETY: the pointer is not NULL, and the caller vouches for the rest.
    (!array.is_null()).then(|| unsafe { std::slice::from_raw_parts(array, count) })
}

/// The handles in a C array, or `None` if the array is NULL.
///
/// # Safety
/// `array` is NULL or holds `count` pointers, each NULL or a live handle, that outlive `'a`.
pub(super) unsafe fn handles<'a, T>(
    array: *const *const T,
    count: usize,
) -> Option<impl Iterator<Item = Option<&'a T>>>
where
    T: 'a,
{
    let array = NonNull::new(array.cast_mut())?;
    // SAFETY: every position is within the array, and the caller vouches for its entries.
    Some((0..count).map(move |position| unsafe { array.add(position).read().as_ref() }))
}

/// Where a result goes. The memory may be uninitialised, so it is only ever written.
pub(super) struct Out<T> {
    place: Option<NonNull<T>>,
    capacity: usize,
}

impl<T> Out<T> {
    /// # Safety
    /// `place` is NULL or can be written for as long as this lives.
    pub unsafe fn new(place: *mut T) -> Self {
        // SAFETY: the caller vouches for one value.
        unsafe { Self::array(place, 1) }
    }

    /// # Safety
    /// `place` is NULL or has room for `capacity` values for as long as this lives.
    pub unsafe fn array(place: *mut T, capacity: usize) -> Self {
        Self { place: NonNull::new(place), capacity }
    }

    /// Fails if the pointer is NULL. It is for a result without which the call makes no sense.
    pub fn required(self, name: &str) -> CResult<Self> {
        required(self.place, name).map(|_| self)
    }

    pub fn set(&self, value: T) {
        self.fill([value]);
    }

    /// Writes the values. Those that do not fit are dropped, as are all if the pointer is NULL.
    pub fn fill(&self, values: impl IntoIterator<Item = T>) {
        let Some(place) = self.place else { return };
        for (position, value) in (0..self.capacity).zip(values) {
            // SAFETY: the position is within the capacity that the constructor vouched for.
            unsafe { place.add(position).write(value) };
        }
    }
}

impl<T> Out<*mut T> {
    /// The place for a new handle. It is set to NULL, and stays so unless a handle is given.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn handle(place: *mut *mut T) -> Self {
        // SAFETY: the contracts are the same.
        let out = unsafe { Self::new(place) };
        out.set(ptr::null_mut());
        out
    }

    pub fn give(&self, handle: Option<T>) {
        if let (Some(_), Some(handle)) = (self.place, handle) {
            self.set(Box::into_raw(Box::new(handle)));
        }
    }
}

pub(super) fn job_ref(id: u64, index: i64) -> CResult<JobRef> {
    let wrong = |_| invalid!("{index} is neither an array index nor XCE_WHOLE_JOB");
    let index = (index != XCE_WHOLE_JOB).then(|| u32::try_from(index).map_err(wrong));
    Ok(JobRef { job: JobId(id), index: index.transpose()? })
}

pub(super) fn c_index(index: Option<u32>) -> i64 {
    index.map_or(XCE_WHOLE_JOB, i64::from)
}
