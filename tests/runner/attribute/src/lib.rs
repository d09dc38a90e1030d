//! The `#[test]` attribute of `xce_test_runner`. An attribute needs a crate of its own.

use proc_macro::{TokenStream, TokenTree};

/// Leaves the function as it is, and registers it with the runner.
#[proc_macro_attribute]
pub fn test(_arguments: TokenStream, mut function: TokenStream) -> TokenStream {
    let is_fn =
        |token: &TokenTree| matches!(token, TokenTree::Ident(word) if word.to_string() == "fn");
    let mut from_fn = function.clone().into_iter().skip_while(|token| !is_fn(token));
    let name = from_fn.nth(1).expect("#[test] belongs on a function");
    let mut registration: TokenStream = "::xce_test_runner::register!".parse().unwrap();
    let arguments = proc_macro::Group::new(proc_macro::Delimiter::Brace, name.into());
    registration.extend([TokenTree::Group(arguments)]);
    function.extend(registration);
    function
}
