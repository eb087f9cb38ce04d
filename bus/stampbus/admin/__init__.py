"""Operations on stored messages, shared by the CLI and the operator."""
