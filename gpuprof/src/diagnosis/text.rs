//! Makes text from outside safe to print, and safe to paste.

const LONGEST: usize = 400;

/// `text` on one line of bounded length, with whatever a terminal would act on written as an escape.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == LONGEST => return shown + "...",
            ' '..='~' => shown.push(character),
            _ if character.is_alphanumeric() => shown.push(character),
            _ => shown.extend(character.escape_default()),
        }
    }
    shown
}

/// `text` if a shell takes it as one plain word that is no option, else `placeholder`.
///
/// Nothing else from a snapshot goes into a remedy. Quoting would not do, since prose gets pasted along with commands.
pub(super) fn word<'a>(text: Option<&'a str>, placeholder: &'a str) -> &'a str {
    let plain = |character: char| character.is_ascii_alphanumeric() || "._-+:/@".contains(character);
    text.filter(|text| {
        (1..LONGEST).contains(&text.len()) && !text.starts_with('-') && text.chars().all(plain)
    })
    .unwrap_or(placeholder)
}
