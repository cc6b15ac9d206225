//! From DCGM's union, with its magic numbers, to a [`Value`].

use dcgm_sys::*;

use crate::watch::{Blank, Field, Value, catalog};

/// Writes over `out`, and keeps its buffer if it has one.
#[inline]
pub(super) fn decode(raw: &dcgmFieldValue_v2, field: Field, out: &mut Value) {
    // With a status, the type and the value are filler.
    if raw.status != 0 {
        *out = Value::Blank(blank_of_status(dcgmReturn_t(raw.status)));
        return;
    }
    // SAFETY: the union was zeroed before libdcgm wrote to it, and any bytes are valid for each member.
    unsafe {
        match raw.fieldType as u8 {
            DCGM_FT_DOUBLE => *out = real(raw.value.dbl, field),
            DCGM_FT_INT64 | DCGM_FT_TIMESTAMP => *out = integer(raw.value.i64_, field),
            DCGM_FT_STRING => string(&text(&raw.value.str_), out),
            DCGM_FT_BINARY => bytes(raw.value.blob.iter().map(|byte| byte.to_ne_bytes()[0]), out),
            _ => *out = Value::Blank(Blank::Unsupported),
        }
    }
}

fn blank_of_status(status: dcgmReturn_t) -> Blank {
    match status {
        DCGM_ST_NO_DATA | DCGM_ST_NOT_WATCHED => Blank::NoData,
        DCGM_ST_STALE_DATA => Blank::Stale,
        DCGM_ST_UNKNOWN_FIELD => Blank::NotFound,
        DCGM_ST_NOT_SUPPORTED | DCGM_ST_FUNCTION_NOT_FOUND => Blank::Unsupported,
        DCGM_ST_NO_PERMISSION | DCGM_ST_REQUIRES_ROOT => Blank::Denied,
        other => Blank::Status(other.0),
    }
}

fn blank(distance: i64) -> Value {
    Value::Blank(match distance {
        1 => Blank::NotFound,
        2 => Blank::Unsupported,
        3 => Blank::Denied,
        _ => Blank::NoData,
    })
}

#[inline]
fn real(number: f64, field: Field) -> Value {
    if !number.is_finite() || number >= DCGM_FP64_BLANK {
        blank((number - DCGM_FP64_BLANK) as i64)
    } else if catalog::is_ratio(field) {
        Value::Ratio(number)
    } else {
        Value::Float(number)
    }
}

#[inline]
fn integer(number: i64, field: Field) -> Value {
    let (wide, narrow) = (DCGM_INT64_BLANK as i64, i64::from(DCGM_INT32_BLANK));
    if number >= wide {
        blank(number - wide)
    } else if catalog::is_byte_rate(field) {
        u64::try_from(number).map_or(blank(0), Value::BytesPerSecond)
    } else if (narrow..=narrow + 3).contains(&number) {
        // Some fields carry the 32-bit blanks. Larger numbers than those are real.
        blank(number - narrow)
    } else {
        Value::Integer(number)
    }
}

fn string(text: &str, out: &mut Value) {
    match (text.strip_prefix("<<<"), out) {
        (Some("NOT_FOUND>>>"), out) => *out = blank(1),
        (Some("NOT_SUPPORTED>>>"), out) => *out = blank(2),
        (Some("NOT_PERM>>>"), out) => *out = blank(3),
        (Some(_), out) => *out = blank(0),
        (None, Value::Text(kept)) => text.clone_into(kept),
        (None, out) => *out = Value::Text(text.to_owned()),
    }
}

fn bytes(bytes: impl Iterator<Item = u8>, out: &mut Value) {
    let Value::Bytes(kept) = out else {
        return *out = Value::Bytes(bytes.collect());
    };
    kept.clear();
    kept.extend(bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    const POWER: Field = Field::new(155);

    #[test]
    fn a_magic_number_is_a_reason() {
        let reasons = [Blank::NoData, Blank::NotFound, Blank::Unsupported, Blank::Denied];
        let texts = ["<<<NULL>>>", "<<<NOT_FOUND>>>", "<<<NOT_SUPPORTED>>>", "<<<NOT_PERM>>>"];
        for (distance, (reason, text)) in (0..).zip(reasons.into_iter().zip(texts)) {
            let mut from_text = Value::Text("old".into());
            string(text, &mut from_text);
            let from_real = real(2f64.powi(47) + distance as f64, Field::SM_ACTIVE);
            let from_integers =
                [0x7fff_fff0, 0x7fff_ffff_ffff_fff0].map(|base| integer(base + distance, POWER));
            assert!(
                from_integers
                    .iter()
                    .chain([&from_text, &from_real])
                    .all(|value| value.blank() == Some(reason))
            );
        }
        assert_eq!(real(f64::NAN, POWER).blank(), Some(Blank::NoData));
    }

    #[test]
    fn a_large_number_is_not_a_blank() {
        assert_eq!(integer(0x7fff_fff0, Field::PCIE_RX), Value::BytesPerSecond(0x7fff_fff0));
        assert_eq!(integer(1 << 40, Field::new(156)), Value::Integer(1 << 40));
    }

    #[test]
    fn the_status_comes_before_the_type() {
        let unwatched =
            dcgmFieldValue_v2 { status: -16, fieldType: DCGM_FT_INT64.into(), ..Default::default() };
        let mut value = Value::Ratio(1.0);
        decode(&unwatched, Field::SM_ACTIVE, &mut value);
        assert_eq!(value, Value::Blank(Blank::NoData));
    }
}
