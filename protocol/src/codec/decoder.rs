//! The serde deserializer of the tagged format. No length is trusted beyond the bytes at hand.

use std::fmt::Display;

use serde::de::value::U32Deserializer;
use serde::de::{self, DeserializeSeed, Error as _, Visitor};

use super::level::{self, TypeName};
use super::{DecodeError, ONE_BYTE_NUMBERS, ZEROS, is_positional, positional};

/// A decoding error. It is boxed so that a `Result` is small enough for registers.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Undecodable(pub Box<DecodeError>);

impl de::Error for Undecodable {
    #[cold]
    fn custom<T: Display>(cause: T) -> Self {
        Self(Box::new(DecodeError::Malformed(cause.to_string())))
    }
}

type Decoded<T> = Result<T, Undecodable>;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Lenient,
    Strict,
    Untagged,
}

pub struct Decoder<'de> {
    pub input: &'de [u8],
    pub mode: Mode,
}

impl<'de> Decoder<'de> {
    /// A decoder that supplies the zero value of each field that a record lacks.
    fn zeros() -> Self {
        Self { input: &ZEROS, mode: Mode::Strict }
    }

    #[inline]
    fn take<T: bincode::Decode<()>>(&mut self) -> Decoded<T> {
        let decoded = bincode::decode_from_slice(self.input, positional::config());
        let (value, used) = decoded.map_err(Undecodable::custom)?;
        self.input = &self.input[used..];
        Ok(value)
    }

    #[inline]
    fn take_number<T: bincode::Decode<()> + From<u8>>(&mut self) -> Decoded<T> {
        match self.input {
            [byte @ ..ONE_BYTE_NUMBERS, rest @ ..] => {
                self.input = rest;
                Ok((*byte).into())
            }
            _ => self.take(),
        }
    }

    #[inline]
    fn take_flag(&mut self) -> Decoded<bool> {
        match self.take_number::<u8>()? {
            flag @ (0 | 1) => Ok(flag == 1),
            _ => Err(Undecodable::custom("a flag is neither 0 nor 1")),
        }
    }

    /// Reads a count of bytes or of elements. Each element takes at least one byte, so a count
    /// beyond the input is forged.
    #[inline]
    fn take_length(&mut self) -> Decoded<usize> {
        let length = self.take_number()?;
        if length > self.input.len() {
            return Err(Undecodable::custom("a length reaches past the end"));
        }
        Ok(length)
    }

    #[inline]
    fn take_bytes(&mut self) -> Decoded<&'de [u8]> {
        let length = self.take_length()?;
        let (bytes, rest) = self.input.split_at(length);
        self.input = rest;
        Ok(bytes)
    }

    #[inline]
    fn record<V: Visitor<'de>>(&mut self, owner: TypeName, visitor: V) -> Decoded<V::Value> {
        let pending = if self.mode == Mode::Untagged { 0 } else { self.take_number()? };
        let mut fields = FieldDecoder { decoder: self, owner, tag: 0, pending };
        let value = visitor.visit_seq(&mut fields)?;
        if fields.pending != 0 {
            fields.skip_unknown()?;
        }
        Ok(value)
    }
}

macro_rules! by_bincode {
    ($($method:ident: $take:ident, $visit:ident;)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
            visitor.$visit(self.$take()?)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Decoder<'de> {
    type Error = Undecodable;

    by_bincode! {
        deserialize_bool: take_flag, visit_bool;
        deserialize_char: take, visit_char;
        deserialize_f32: take, visit_f32;
        deserialize_f64: take, visit_f64;
        deserialize_i8: take, visit_i8;
        deserialize_i16: take, visit_i16;
        deserialize_i32: take, visit_i32;
        deserialize_i64: take, visit_i64;
        deserialize_u8: take, visit_u8;
        deserialize_u16: take_number, visit_u16;
        deserialize_u32: take_number, visit_u32;
        deserialize_u64: take_number, visit_u64;
        deserialize_u128: take_number, visit_u128;
    }

    serde::forward_to_deserialize_any!(identifier ignored_any unit_struct);

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Decoded<V::Value> {
        Err(Undecodable::custom("the format does not describe its own types"))
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        visitor.visit_borrowed_str(str::from_utf8(self.take_bytes()?).map_err(Undecodable::custom)?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        visitor.visit_borrowed_bytes(self.take_bytes()?)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        self.deserialize_bytes(visitor)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        if self.take_flag()? { visitor.visit_some(self) } else { visitor.visit_none() }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Decoded<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        let left = self.take_length()?;
        visitor.visit_seq(ElementDecoder { decoder: self, left })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        let left = self.take_length()?;
        visitor.visit_map(ElementDecoder { decoder: self, left })
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, left: usize, visitor: V) -> Decoded<V::Value> {
        visitor.visit_seq(ElementDecoder { decoder: self, left })
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Decoded<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Decoded<V::Value> {
        match is_positional(name) {
            true => self.deserialize_tuple(fields.len(), visitor),
            false => self.record((name, ""), visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Decoded<V::Value> {
        let index: u32 = self.take_number()?;
        let Some(variant) = variants.get(index as usize) else {
            return Err(Undecodable(DecodeError::Unknown(name, "variant", index).into()));
        };
        visitor.visit_enum(VariantDecoder { decoder: self, owner: (name, variant), index })
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// The elements of a list or a tuple, or the entries of a map.
struct ElementDecoder<'d, 'de> {
    decoder: &'d mut Decoder<'de>,
    left: usize,
}

impl<'de> de::SeqAccess<'de> for ElementDecoder<'_, 'de> {
    type Error = Undecodable;

    #[inline]
    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Decoded<Option<T::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.decoder).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

impl<'de> de::MapAccess<'de> for ElementDecoder<'_, 'de> {
    type Error = Undecodable;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Decoded<Option<K::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Decoded<V::Value> {
        seed.deserialize(&mut *self.decoder)
    }
}

/// Gives a record's fields in the order in which the reader's type declares them.
struct FieldDecoder<'d, 'de> {
    decoder: &'d mut Decoder<'de>,
    owner: TypeName,
    /// The tag of the last field that was given.
    tag: u32,
    /// The tag of the next field in the input, or 0 at the record's end.
    pending: u32,
}

impl<'de> FieldDecoder<'_, 'de> {
    /// Takes the bytes of the pending field, and the tag that follows them.
    #[inline]
    fn take_value(&mut self) -> Decoded<&'de [u8]> {
        let (tag, bytes) = (self.pending, self.decoder.take_bytes()?);
        self.pending = self.decoder.take_number()?;
        if (1..=tag).contains(&self.pending) {
            return Err(Undecodable::custom("the tags of a record are out of order"));
        }
        Ok(bytes)
    }

    fn skip_unknown(&mut self) -> Decoded<()> {
        if self.decoder.mode == Mode::Strict {
            return Err(Undecodable(
                DecodeError::Unknown(self.owner.0, "field", self.pending).into(),
            ));
        }
        while self.pending != 0 {
            self.take_value()?;
        }
        Ok(())
    }

    /// A decoder over the next field's bytes, or `None` if the input has no such tag.
    #[inline]
    fn next_source(&mut self) -> Decoded<Option<Decoder<'de>>> {
        self.tag += 1;
        if self.pending == self.tag {
            return Ok(Some(Decoder { input: self.take_value()?, mode: self.decoder.mode }));
        }
        Ok(None)
    }
}

impl<'de> de::SeqAccess<'de> for FieldDecoder<'_, 'de> {
    type Error = Undecodable;

    #[inline]
    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Decoded<Option<T::Value>> {
        let (mut own, mut zeros) = (self.next_source()?, Decoder::zeros());
        let is_bare =
            self.decoder.mode == Mode::Untagged && level::addition(self.owner, self.tag).is_none();
        let source = match &mut own {
            Some(own) => own,
            None if is_bare => &mut *self.decoder,
            None => &mut zeros,
        };
        let value = seed.deserialize(source)?;
        if own.is_some_and(|own| !own.input.is_empty()) {
            return Err(Undecodable::custom("a field is longer than its value"));
        }
        Ok(Some(value))
    }
}

struct VariantDecoder<'d, 'de> {
    decoder: &'d mut Decoder<'de>,
    owner: TypeName,
    index: u32,
}

impl<'de> de::EnumAccess<'de> for VariantDecoder<'_, 'de> {
    type Error = Undecodable;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Decoded<(V::Value, Self)> {
        Ok((seed.deserialize(U32Deserializer::<Undecodable>::new(self.index))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for VariantDecoder<'_, 'de> {
    type Error = Undecodable;

    fn unit_variant(self) -> Decoded<()> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Decoded<T::Value> {
        seed.deserialize(self.decoder)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Decoded<V::Value> {
        de::Deserializer::deserialize_tuple(self.decoder, length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &[&str], visitor: V) -> Decoded<V::Value> {
        self.decoder.record(self.owner, visitor)
    }
}
