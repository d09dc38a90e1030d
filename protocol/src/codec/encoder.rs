//! The serde serializer of the tagged format.

use serde::{Serialize, ser};

use super::level::{self, Addition, TypeName};
use super::{ONE_BYTE_NUMBERS, ZEROS, is_positional, positional};

#[derive(Debug, thiserror::Error)]
#[error("the value cannot be encoded")]
pub struct Unencodable;

impl ser::Error for Unencodable {
    fn custom<T>(_: T) -> Self {
        Self
    }
}

type Written = Result<(), Unencodable>;

/// How the encoder treats the fields and variants that levels after the first have added.
#[derive(Clone, Copy, PartialEq)]
pub enum Additions {
    Written,
    /// Additions are written, and the newest is remembered in [`Encoder::newest`].
    Noted,
    LeftOutAbove(u16),
}

pub struct Encoder<'a> {
    out: &'a mut Vec<u8>,
    additions: Additions,
    pub newest: Option<Addition>,
}

impl<'a> Encoder<'a> {
    pub fn new(out: &'a mut Vec<u8>, additions: Additions) -> Self {
        Self { out, additions, newest: None }
    }

    #[inline]
    fn put(&mut self, value: impl bincode::Encode) -> Written {
        match bincode::encode_into_std_write(value, self.out, positional::config()) {
            Ok(_) => Ok(()),
            Err(_) => Err(Unencodable),
        }
    }

    #[inline]
    fn put_number(&mut self, number: impl Into<u64>) -> Written {
        let number = number.into();
        if number >= ONE_BYTE_NUMBERS.into() {
            return self.put(number);
        }
        self.out.push(number as u8);
        Ok(())
    }

    /// Writes a number over the one byte that was kept for it at `position`.
    #[inline]
    fn fill_in(&mut self, position: usize, number: usize) -> Written {
        if number >= ONE_BYTE_NUMBERS.into() {
            return self.widen(position, number);
        }
        self.out[position] = number as u8;
        Ok(())
    }

    fn widen(&mut self, position: usize, number: usize) -> Written {
        let mut buffer = [0; 9];
        let length = bincode::encode_into_slice(number, &mut buffer, positional::config());
        let wide = &buffer[..length.map_err(|_| Unencodable)?];
        self.out.splice(position..=position, wide.iter().copied());
        Ok(())
    }

    /// Whether the reader can be given this field or variant.
    #[inline]
    fn admits(&mut self, owner: TypeName, tag: u32) -> bool {
        self.additions == Additions::Written || self.admits_by_level(owner, tag)
    }

    fn admits_by_level(&mut self, owner: TypeName, tag: u32) -> bool {
        let Some(addition) = level::addition(owner, tag) else { return true };
        if self.newest.is_none_or(|newest| newest.level < addition.level) {
            self.newest = Some(addition);
        }
        !matches!(self.additions, Additions::LeftOutAbove(level) if level < addition.level)
    }

    #[inline]
    fn variant(&mut self, name: &'static str, index: u32) -> Written {
        if self.admits((name, ""), index) { self.put_number(index) } else { Err(Unencodable) }
    }

    /// Writes a value, or nothing if it holds a variant that is too new. Returns whether it wrote.
    #[inline]
    fn unless_too_new<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<bool, Unencodable> {
        let start = self.out.len();
        match value.serialize(&mut *self) {
            Ok(()) => Ok(true),
            Err(_) if matches!(self.additions, Additions::LeftOutAbove(_)) => {
                self.out.truncate(start);
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}

macro_rules! by_bincode {
    ($put:ident: $($method:ident($type:ty)),*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Written {
            self.$put(value)
        }
    )*};
}

impl<'e, 'a> ser::Serializer for &'e mut Encoder<'a> {
    type Ok = ();
    type Error = Unencodable;
    type SerializeSeq = ListEncoder<'e, 'a>;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = RecordEncoder<'e, 'a>;
    type SerializeStructVariant = RecordEncoder<'e, 'a>;

    by_bincode! {
        put_number: serialize_bool(bool), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64)
    }

    by_bincode! {
        put: serialize_char(char), serialize_f32(f32), serialize_f64(f64), serialize_i8(i8),
        serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_u8(u8),
        serialize_u128(u128)
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Written {
        self.serialize_bytes(text.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, bytes: &[u8]) -> Written {
        self.put_number(bytes.len() as u64)?;
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Written {
        self.put_number(false)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Written {
        let flag = self.out.len();
        self.put_number(true)?;
        if !self.unless_too_new(value)? {
            self.out[flag] = 0;
        }
        Ok(())
    }

    fn serialize_unit(self) -> Written {
        Ok(())
    }

    fn serialize_unit_struct(self, _: &'static str) -> Written {
        Ok(())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Written {
        value.serialize(self)
    }

    fn serialize_unit_variant(self, name: &'static str, index: u32, _: &str) -> Written {
        self.variant(name, index)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        index: u32,
        _: &str,
        value: &T,
    ) -> Written {
        self.variant(name, index)?;
        value.serialize(self)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<ListEncoder<'e, 'a>, Unencodable> {
        let start = self.out.len();
        self.out.push(0);
        Ok(ListEncoder { encoder: self, start, count: 0 })
    }

    fn serialize_map(self, length: Option<usize>) -> Result<Self, Unencodable> {
        self.put(length.ok_or(Unencodable)?)?;
        Ok(self)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Unencodable> {
        Ok(self)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self, Unencodable> {
        Ok(self)
    }

    fn serialize_tuple_variant(
        self,
        name: &'static str,
        index: u32,
        _: &str,
        _: usize,
    ) -> Result<Self, Unencodable> {
        self.variant(name, index)?;
        Ok(self)
    }

    #[inline]
    fn serialize_struct(
        self,
        name: &'static str,
        _: usize,
    ) -> Result<RecordEncoder<'e, 'a>, Unencodable> {
        Ok(RecordEncoder {
            encoder: self,
            owner: (name, ""),
            is_tagged: !is_positional(name),
            tag: 0,
        })
    }

    fn serialize_struct_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<RecordEncoder<'e, 'a>, Unencodable> {
        self.variant(name, index)?;
        Ok(RecordEncoder { encoder: self, owner: (name, variant), is_tagged: true, tag: 0 })
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// Encodes a list. The length is filled in at the end, because elements may be left out.
pub struct ListEncoder<'e, 'a> {
    encoder: &'e mut Encoder<'a>,
    start: usize,
    count: usize,
}

impl ser::SerializeSeq for ListEncoder<'_, '_> {
    type Ok = ();
    type Error = Unencodable;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        self.count += usize::from(self.encoder.unless_too_new(value)?);
        Ok(())
    }

    fn end(self) -> Written {
        self.encoder.fill_in(self.start, self.count)
    }
}

pub struct RecordEncoder<'e, 'a> {
    encoder: &'e mut Encoder<'a>,
    owner: TypeName,
    is_tagged: bool,
    /// The tag of the last field that was encoded.
    tag: u32,
}

impl RecordEncoder<'_, '_> {
    #[inline]
    fn field<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        let encoder = &mut *self.encoder;
        if !self.is_tagged {
            return value.serialize(encoder);
        }
        self.tag += 1;
        let field_start = encoder.out.len();
        encoder.put_number(self.tag)?;
        encoder.out.push(0);
        let value_start = encoder.out.len();
        let newest = encoder.newest;
        let written = value.serialize(&mut *encoder);

        let bytes = &encoder.out[value_start..];
        let length = bytes.len();
        let is_zero = length <= ZEROS.len() && bytes.iter().all(|&byte| byte == 0);
        if (is_zero && written.is_ok()) || !encoder.admits(self.owner, self.tag) {
            encoder.out.truncate(field_start);
            // The reader never sees the variants in a field that is left out.
            encoder.newest = newest;
            return Ok(());
        }
        written?;
        encoder.fill_in(value_start - 1, length)
    }

    #[inline]
    fn finish(self) -> Written {
        if self.is_tagged {
            self.encoder.out.push(0);
        }
        Ok(())
    }
}

macro_rules! as_record {
    ($($kind:ident),*) => {$(
        impl ser::$kind for RecordEncoder<'_, '_> {
            type Ok = ();
            type Error = Unencodable;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, _: &str, value: &T) -> Written {
                self.field(value)
            }

            fn skip_field(&mut self, _: &str) -> Written {
                self.tag += 1;
                Ok(())
            }

            fn end(self) -> Written {
                self.finish()
            }
        }
    )*};
}

as_record!(SerializeStruct, SerializeStructVariant);

macro_rules! as_bare_values {
    ($($kind:ident: $($method:ident),+;)*) => {$(
        impl ser::$kind for &mut Encoder<'_> {
            type Ok = ();
            type Error = Unencodable;

            $(fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
                value.serialize(&mut **self)
            })+

            fn end(self) -> Written {
                Ok(())
            }
        }
    )*};
}

as_bare_values! {
    SerializeTuple: serialize_element;
    SerializeTupleStruct: serialize_field;
    SerializeTupleVariant: serialize_field;
    SerializeMap: serialize_key, serialize_value;
}
