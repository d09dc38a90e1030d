//! The inputs of a function's array, one for each element.

use std::collections::BTreeMap;
use std::sync::Arc;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::spec::within;
use super::{Array, JobOption, Options};
use crate::limits::ELEMENT_INPUTS_BYTES;
use crate::{IndexSet, Invalid, invalid};

/// The inputs of some elements, by index. A worker gets only those of the elements that it is sent.
pub type SomeInputs = BTreeMap<u32, BString>;

/// All inputs lie in one buffer, so a job takes about as much memory as its submission had bytes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Inputs {
    indexes: IndexSet,
    /// Where each element's input ends in `bytes`, in the order of the indexes.
    ends: Vec<u32>,
    bytes: BString,
}

impl Inputs {
    pub fn get(&self, index: u32) -> Option<&[u8]> {
        if !self.indexes.contains(index) {
            return None;
        }
        let position = self.indexes.rank(index) as usize - 1;
        let start = if position == 0 { 0 } else { *self.ends.get(position - 1)? };
        self.bytes.get(start as usize..*self.ends.get(position)? as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &[u8])> {
        self.indexes.iter().filter_map(|index| Some((index, self.get(index)?)))
    }

    pub fn of(&self, indexes: impl IntoIterator<Item = u32>) -> SomeInputs {
        indexes.into_iter().filter_map(|index| Some((index, self.get(index)?.into()))).collect()
    }

    fn check_size(&self) -> Result<(), Invalid> {
        let size = self.bytes.len() + size_of_val(&self.ends[..]);
        within("the list of inputs", size, ELEMENT_INPUTS_BYTES)
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        let is_whole = self.ends.len() as u64 == self.indexes.len()
            && self.ends.is_sorted()
            && self.ends.last().is_some_and(|&end| end as usize == self.bytes.len());
        if !is_whole {
            return Err(invalid!("the list of inputs is damaged"));
        }
        self.check_size()
    }

    pub(super) fn check_against(&self, array: Option<&Array>) -> Result<(), Invalid> {
        let array = array.ok_or_else(|| invalid!("a list of inputs needs --array"))?;
        match (&array.indexes - &self.indexes).min() {
            Some(index) => Err(invalid!("the list of inputs has none for element {index}")),
            None => Ok(()),
        }
    }
}

impl Options {
    /// Gives each element of the array its own input, in the order of the indexes. A job that is not
    /// an array becomes one, with indexes from 0.
    pub fn set_inputs(
        &mut self,
        list: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<(), Invalid> {
        let mut inputs = Inputs::default();
        for input in list {
            within("an input", input.as_ref().len(), ELEMENT_INPUTS_BYTES)?;
            inputs.bytes.extend_from_slice(input.as_ref());
            inputs.ends.push(inputs.bytes.len() as u32);
            inputs.check_size()?;
        }
        let count = inputs.ends.len() as u32;
        match self.array().map(|array| &array.indexes) {
            _ if count == 0 => return Err(invalid!("the list of inputs is empty")),
            Some(indexes) if indexes.len() == u64::from(count) => inputs.indexes = indexes.clone(),
            Some(indexes) => {
                let elements = indexes.len();
                return Err(invalid!("there are {count} inputs for {elements} elements"));
            }
            None => {
                inputs.indexes.insert_range(0..count);
                let array = Array { indexes: inputs.indexes.clone(), throttle: None };
                self.set(JobOption::Array(Box::new(array)));
            }
        }
        self.set(JobOption::Inputs(Arc::new(inputs)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::parse_option;

    fn array(indexes: &str) -> Options {
        Options::from_iter([parse_option("array", Some(indexes.as_bytes())).unwrap()])
    }

    #[test]
    fn inputs_go_to_the_indexes_in_order() {
        let mut options = array("70000,3,5");
        options.set_inputs(["a", "", "bc"]).unwrap();
        let inputs = options.inputs().unwrap();
        assert_eq!(Vec::from_iter(inputs.iter()), [(3, &b"a"[..]), (5, b""), (70_000, b"bc")]);
        assert_eq!(inputs.get(4), None);
        assert_eq!(inputs.check_against(array("5").array()), Ok(()));
        assert!(inputs.check_against(array("3-5").array()).unwrap_err().0.ends_with("element 4"));
    }

    #[test]
    fn a_list_that_does_not_fit_is_refused() {
        let refusal = |list: &[&[u8]]| array("1-2").set_inputs(list).unwrap_err().0;
        assert_eq!(refusal(&[]), "the list of inputs is empty");
        assert_eq!(refusal(&[b"a", b"b", b"c"]), "there are 3 inputs for 2 elements");
        assert!(refusal(&[&vec![0; ELEMENT_INPUTS_BYTES]]).contains("limit of 8"));
        let damaged = Inputs { indexes: [1, 2].into(), ends: vec![9, 1], bytes: "a".into() };
        assert_eq!((damaged.get(1), damaged.get(2)), (None, None));
        assert!(damaged.check().is_err());
    }
}
