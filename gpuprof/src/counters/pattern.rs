//! The patterns that pick kernels and metrics by name.

/// Matches anywhere in a name, in any letter case. `*` stands for any text, and `|` separates alternatives. So does a
/// comma, unless the pattern has brackets, as a pasted C++ name with commas of its own does.
#[derive(Clone, Debug)]
pub(super) struct Pattern(Vec<String>);

impl Pattern {
    pub(super) fn new(text: &str) -> Self {
        let separators: &[char] = if text.contains(['<', '>', '(', ')']) { &['|'] } else { &['|', ','] };
        // `.*` is how people who expect a regular expression write `*`.
        let alternatives =
            text.split(separators).map(|one| one.trim().replace(".*", "*").to_ascii_lowercase());
        Self(alternatives.filter(|one| !one.is_empty()).collect())
    }

    /// A pattern with nothing in it matches every name.
    pub(super) fn matches(&self, name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        let found = |one: &String| {
            one.split('*').try_fold(&*name, |rest, part| Some(rest.split_once(part)?.1)).is_some()
        };
        self.0.is_empty() || self.0.iter().any(found)
    }
}

#[cfg(test)]
mod tests {
    use super::Pattern;

    #[test]
    fn parts_match_in_order_anywhere() {
        let matches = |pattern, name| Pattern::new(pattern).matches(name);
        assert!(matches(" GEMM ", "sm90_xmma_gemm_f16"));
        assert!(matches("sm90*f16", "sm90_xmma_gemm_f16"));
        assert!(matches("conv | sm90.*gemm", "sm90_xmma_gemm_f16"));
        assert!(matches("conv, gemm", "sm90_xmma_gemm_f16"));
        assert!(matches("add<int, 4>", "add<int, 4>") && !matches("add<int, 4>", "add<int, 8>"));
        assert!(matches("", "anything"));
        assert!(!matches("f16*sm90", "sm90_xmma_gemm_f16"));
        assert!(!matches("conv|", "sm90_xmma_gemm_f16"));
    }
}
