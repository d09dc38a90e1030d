//! The trait that gives a type its JSON view, and the views of plain values.

use std::borrow::Cow;
use std::time::Duration;

use bstr::{BStr, BString};
use schemars::JsonSchema;
use serde::{Serialize, Serializer};
use serde_json::{Number, Value};

use crate::units::{Gpus, Size, Span};
use crate::{JobId, Timestamp};

/// A type that users see as JSON.
pub trait ToJson {
    /// The JSON's shape, from which both the text and the JSON Schema are derived. It is a type of
    /// its own because the model's `Serialize` is the wire format, which users never see.
    type View<'a>: Serialize + JsonSchema
    where
        Self: 'a;

    fn view(&self) -> Self::View<'_>;

    /// The view as a JSON value, for a caller that adds fields. Writing the view as text is faster.
    fn to_json(&self) -> Value {
        serde_json::to_value(self.view()).expect("a view's keys are strings")
    }
}

/// Implements [`ToJson`] for a type that already has the shape of its JSON.
#[macro_export]
macro_rules! is_own_view {
    ($type:ty) => {
        impl $crate::json::ToJson for $type {
            type View<'view>
                = &'view Self
            where
                Self: 'view;

            fn view(&self) -> &Self {
                self
            }
        }
    };
}

is_own_view!(Value);

#[derive(Serialize, JsonSchema)]
#[schemars(inline, description = "Bytes")]
pub struct Bytes(u64);

#[derive(Serialize, JsonSchema)]
#[schemars(inline, description = "Seconds")]
pub struct Seconds(Amount);

// A whole amount is written without a fraction, because shell scripts compare the text.
#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub struct Amount(Number);

impl Amount {
    pub(super) fn new(value: f64) -> Self {
        let fractional = Number::from_f64(value).filter(|_| value.fract() != 0.0);
        Self(fractional.unwrap_or_else(|| (value as u64).into()))
    }
}

// The fraction always has six digits, so that times sort as text.
#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline, extend("format" = "date-time"))]
pub struct Time(#[schemars(with = "String")] Timestamp);

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:.6}", self.0.to_jiff()))
    }
}

impl ToJson for BStr {
    type View<'a> = Cow<'a, str>;

    fn view(&self) -> Self::View<'_> {
        String::from_utf8_lossy(self)
    }
}

impl ToJson for BString {
    type View<'a> = Cow<'a, str>;

    fn view(&self) -> Self::View<'_> {
        String::from_utf8_lossy(self)
    }
}

impl ToJson for Size {
    type View<'a> = Bytes;

    fn view(&self) -> Self::View<'_> {
        Bytes(self.0)
    }
}

impl ToJson for Gpus {
    type View<'a> = Amount;

    fn view(&self) -> Self::View<'_> {
        Amount::new(self.as_f64())
    }
}

impl ToJson for Duration {
    type View<'a> = Seconds;

    fn view(&self) -> Self::View<'_> {
        Seconds(Amount::new(self.as_secs_f64()))
    }
}

impl ToJson for Span {
    type View<'a> = Seconds;

    fn view(&self) -> Self::View<'_> {
        self.0.view()
    }
}

impl ToJson for Timestamp {
    type View<'a> = Time;

    fn view(&self) -> Self::View<'_> {
        Time(*self)
    }
}

impl ToJson for JobId {
    type View<'a> = u64;

    fn view(&self) -> Self::View<'_> {
        self.0
    }
}

impl<T: ToJson> ToJson for Option<T> {
    type View<'a>
        = Option<T::View<'a>>
    where
        T: 'a;

    fn view(&self) -> Self::View<'_> {
        self.as_ref().map(T::view)
    }
}

impl<T: ToJson> ToJson for Vec<T> {
    type View<'a>
        = Vec<T::View<'a>>
    where
        T: 'a;

    fn view(&self) -> Self::View<'_> {
        self.iter().map(T::view).collect()
    }
}
