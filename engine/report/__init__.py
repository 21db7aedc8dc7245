"""What Kiln tells its user: reasons, counts, the report and the doctor."""
